"""Results as JUnit XML, which most CI systems display. Each run, log or script is one test."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from mlflow_doctor.core.text import printable
from mlflow_doctor.render.console import Style, describe
from mlflow_doctor.render.places import SourceLine
from mlflow_doctor.render.results import ERROR, Result

_SUITE = "mlflow-doctor"
_UNJUDGED = ("unknown", "failed", "killed")


def results_as_junit(results: Sequence[Result]) -> str:
    """Return a document in which a test fails exactly if it keeps the exit status from being 0."""
    suite = ElementTree.Element("testsuite", name=_SUITE, tests=str(len(results)))
    suite.extend([_test_case(result) for result in results])
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    document = ElementTree.Element("testsuites")
    document.append(suite)
    ElementTree.indent(document)
    # In ASCII, with character references, it is right whatever encoding the terminal or the pipe has.
    return ElementTree.tostring(document, encoding="us-ascii", xml_declaration=True).decode()


def _test_case(result: Result) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=_SUITE, name=printable(result.title))
    line = result.alarms and SourceLine.at(result.alarms[0].location)
    if line:
        case.set("file", printable(line.path))
        case.set("line", str(line.number))

    message = printable(result.summary)
    details = [describe(found, Style()) for found in (*result.alarms, *result.symptoms)]
    details += map(printable, result.remarks)
    if result.label == ERROR:
        outcome = ElementTree.SubElement(case, "error", message=message)
    elif result.has_failed:
        outcome = ElementTree.SubElement(case, "failure", message=message, type=result.label)
    elif result.label in _UNJUDGED:
        outcome = ElementTree.SubElement(case, "skipped", message=message)
    else:
        outcome = ElementTree.SubElement(case, "system-out")
        details.insert(0, message)
    outcome.text = "\n".join(details)
    return case
