"""Where a command's reports go, and the exit status that they add up to."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.output_file import PAGE, REPORTS, OutputFile
from mlflow_doctor.core import storage
from mlflow_doctor.core.report import Report

if TYPE_CHECKING:
    from rich.console import Console

_FAILING = {"warning": ("warning", "critical"), "critical": ("critical",), "never": ()}
"""The statuses that make the exit status 1, for each value of --fail-on."""
_SPOOL_BYTES_IN_MEMORY = 1 << 20


class Output:
    """Takes the reports and the errors of a command to the terminal, the JSON and the page.

    Call `show` or `add` with each report, `error` for each unreadable input, and `finish` last.
    """

    def __init__(self, output_format: str, json_out: Path | None, html: Path | None, fail_on: str) -> None:
        self.is_text = output_format == "text"
        self.html: OutputFile | None = None
        if html:
            self.html = OutputFile(html, PAGE)
        self._json_out: OutputFile | None = None
        if json_out:
            self._json_out = OutputFile(json_out, REPORTS)
        self._fail_on = fail_on
        self.errors: list[dict[str, str]] = []
        self._shown: list[Report] = []
        self._failed = False
        # Reports wait on disk, so that memory stays flat however many runs there are.
        self._spool: IO[str] | None = None
        if json_out or not self.is_text:
            self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES_IN_MEMORY, "w+")  # noqa: SIM115

    @cached_property
    def console(self) -> Console:
        from mlflow_doctor.render.terminal import make_console

        return make_console()

    def add(self, report: Report, for_page: bool = False, counts: bool = True) -> None:
        """Put a report in the JSON and, if it `counts`, in the exit status, without printing it."""
        if for_page and self.html:
            self._shown.append(report)
        if counts:
            self.count(report.status)
            if report.gaps:  # Anything may be hiding there.
                self.count("critical")
        if self._spool is not None:
            text = storage.dumps(report.to_dict())
            if self._spool.tell():
                text = f",\n{text}"
            self._spool.write(text)

    def count(self, status: str) -> None:
        """Let the status of a report count towards the exit status."""
        if status in _FAILING[self._fail_on]:
            self._failed = True

    def show(self, report: Report, checks: bool = False) -> None:
        """Add a report, print it in full, and keep it for the page. With `checks`, what passed is named."""
        self.add(report, for_page=True)
        if self.is_text:
            from mlflow_doctor.render.terminal import print_report

            print_report(self.console, report, checks)

    def error(self, source: str, message: str, say: bool = True) -> None:
        """Note an input that could not be read, which makes the exit status 2. With `say`, it is printed too."""
        self.errors.append({"source": source, "error": message})
        if say:
            complain(with_source(source, message))

    def finish(self, page: str | None = None, **more_json: Any) -> NoReturn:
        """Write the JSON and the page, and exit. `page` replaces the page of the reports that were shown."""
        if not self.is_text:
            self._write_json(sys.stdout, more_json)
        if self._json_out:
            with self._json_out.open() as file:
                self._write_json(file, more_json)
        if self.html:
            from mlflow_doctor.render import html

            page = page or html.page(*self._shown, errors=self.errors)
            with self.html.open() as file:
                file.write(page)
        if self.errors:
            sys.exit(2)
        sys.exit(int(self._failed))

    def _write_json(self, file: IO[str], more: Mapping[str, Any]) -> None:
        assert self._spool is not None
        file.write('{"schema_version": 1, "runs": [\n')
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, file)
        rest = storage.dumps({"errors": self.errors, **more})
        file.write(f"\n],{rest.removeprefix('{')}\n")


def with_source(source: str, message: str) -> str:
    """Return the message with its source in front, unless it names that already."""
    if source in message:
        return message
    return f"{source}: {message}"
