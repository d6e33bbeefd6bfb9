"""Where a command's reports go, and the exit status that they add up to."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

from mlflow_doctor.cli.main import complain
from mlflow_doctor.cli.output_file import PAGE, REPORTS, OutputFile
from mlflow_doctor.core import storage
from mlflow_doctor.core.report import Report
from mlflow_doctor.render.github import workflow_commands
from mlflow_doctor.render.junit import results_as_junit
from mlflow_doctor.render.markdown import results_as_markdown
from mlflow_doctor.render.results import ERROR, Result

if TYPE_CHECKING:
    from rich.console import Console

_FAILING = {"warning": ("warning", "critical"), "critical": ("critical",), "never": ()}
"""The statuses that make the exit status 1, for each value of --fail-on."""
_SPOOL_BYTES_IN_MEMORY = 1 << 20


class Output:
    """Takes the reports and the errors of a command to the terminal, the other formats and the page.

    Call `show` or `add` with each report, `error` for each unreadable input, and `finish` last.
    """

    def __init__(
        self, output_format: str, json_out: Path | None, html: Path | None, fail_on: str, verbose: bool = False
    ) -> None:
        self.format = output_format
        self.is_text = output_format == "text"
        self.verbose = verbose
        self.html: OutputFile | None = None
        if html:
            self.html = OutputFile(html, PAGE)
        self._json_out: OutputFile | None = None
        if json_out:
            self._json_out = OutputFile(json_out, REPORTS)
        self._fail_on = fail_on
        self.errors: list[dict[str, str]] = []
        self._shown: list[Report] = []
        self.has_failed = False
        self._has_printed = False
        self._is_on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._keeps_results = output_format in ("markdown", "junit") or self._is_on_github
        self._results: list[Result] = []
        # Reports wait on disk, so that memory stays flat however many runs there are.
        self._spool: IO[str] | None = None
        if json_out or output_format == "json":
            self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES_IN_MEMORY, "w+")  # noqa: SIM115

    @property
    def can_fail(self) -> bool:
        """Whether any finding makes the exit status 1."""
        return bool(_FAILING[self._fail_on])

    @cached_property
    def console(self) -> Console:
        from mlflow_doctor.render.terminal import make_console

        return make_console()

    def add(self, report: Report, for_page: bool = False, counts: bool = True) -> None:
        """Put a report in the JSON and, if it `counts`, in the exit status and the results, without printing it."""
        if for_page and self.html:
            self._shown.append(report)
        if counts:
            status = "critical" if report.lasting_gaps else report.status
            has_failed = self._count(status)
            if self._keeps_results:
                self._results.append(Result.of(report, has_failed))
        if self._spool is not None:
            text = storage.dumps(report.to_dict())
            if self._spool.tell():
                text = f",\n{text}"
            self._spool.write(text)

    def add_result(self, title: str, status: str, summary: str) -> None:
        """Let something that no report holds count as a finding of this status does, such as a worse result."""
        self._results.append(Result(title, status, summary, self._count(status)))

    def _count(self, status: str) -> bool:
        """Let a status count towards the exit status, and return whether it fails the command."""
        has_failed = status in _FAILING[self._fail_on]
        if has_failed:
            self.has_failed = True
        return has_failed

    def show(self, report: Report, in_full: bool = False) -> None:
        """Add the report of a run or a log, print it, and keep it for the page."""
        self.add(report, for_page=True)
        if self.is_text:
            from mlflow_doctor.render.terminal import print_report

            if self._has_printed:
                self.console.print()
            self._has_printed = True
            print_report(self.console, report, self.verbose or in_full)

    def show_script(self, report: Report, facts: Sequence[str] = ()) -> None:
        """Add the report of a script that has just run, print it with its lines of source, and keep it for the page."""
        self.add(report, for_page=True)
        if self.is_text:
            from mlflow_doctor.render.terminal import print_script_report

            print_script_report(self.console, report, self.verbose, facts)

    def error(self, source: str, message: str, say: bool = True) -> None:
        """Note an input that could not be read, which makes the exit status 2. With `say`, it is printed too."""
        self.errors.append({"source": source, "error": message})
        self._results.append(Result(source, ERROR, message, has_failed=True))
        if say:
            complain(with_source(source, message))

    def finish(self, page: str | None = None, markdown: str = "", **more_json: Any) -> NoReturn:
        """Write what is left to write, and exit. `page` and `markdown` replace those of the reports."""
        markdown = markdown or results_as_markdown(self._results)
        if self.format == "json":
            self._write_json(sys.stdout, more_json)
        elif self.format == "markdown":
            print(markdown)
        elif self.format == "junit":
            print(results_as_junit(self._results))
        if self._json_out:
            with self._json_out.open() as file:
                self._write_json(file, more_json)
        if self.html:
            from mlflow_doctor.render import html

            page = page or html.page(*self._shown, errors=self.errors)
            with self.html.open() as file:
                file.write(page)
        if self._is_on_github:
            self._tell_github(markdown)
        if self.errors:
            sys.exit(2)
        sys.exit(int(self.has_failed))

    def _tell_github(self, markdown: str) -> None:
        """Annotate the lines, and add to the job's summary. The runner reads stderr too, so stdout stays as it is."""
        checkout = Path(os.environ.get("GITHUB_WORKSPACE", "."))
        for command in workflow_commands(self._results, checkout):
            print(command, file=sys.stderr)
        summary = os.environ.get("GITHUB_STEP_SUMMARY")
        if not summary:
            return
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(f"{markdown}\n\n")
        except OSError as error:  # A container may inherit the variable without the file.
            complain(f"Cannot add to the job's summary: {error.strerror}.")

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
