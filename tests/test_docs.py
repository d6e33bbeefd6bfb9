"""The manual must be true: its code runs, its commands print what it shows, and its links lead somewhere.

Each page is followed from top to bottom in a copy of examples/, with an empty store. A `diff` block edits the file that
its first line names. In a `console` block, each `$` line is run, and must print the lines under it. Numbers, ids, dates
and the places where lines break are free, but for the number of a source line. A line of `...` stands for any lines.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from mlflow_doctor import Config, Doctor
from mlflow_doctor.cli.main import main
from tests.support import ROOT, cli, run_python
from tests.warm import WarmPython

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]
SLOW_COMMANDS = ("mlflow-doctor diff", "mlflow-doctor review")
"""These start a script several times, so only `make test-trials` runs them."""
WARM = WarmPython("mlflow", "mlflow.store.tracking.sqlalchemy_store", "sklearn.ensemble", "torch._dynamo")
FREE = re.compile(
    r"""
    \b[A-Z][a-z]{2}\ +\d+\ \d\d:\d\d             # a date
    | \d{4}-\d\d-\d\d                           # a date in another year
    | (?<=started\ )\S+                         # a time zone
    | sqlite:\S+                                # a store
    | \b[0-9a-f]{8,}\b                          # an id
    | (?<!\.py:)(?<!\d)-?\d[\d.,]*(e[+-]?\d+)?  # a number,
      (\ (µs|ms|s|min|MiB|GiB)\b)?              # with its unit
    """,
    re.VERBOSE,
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=[str(page.relative_to(ROOT)) for page in found])


def pages_showing(*starts):
    """The examples of rules.md are fragments, which cannot be run."""
    written = [page for page in PAGES if page.name != "rules.md"]
    found = [page for page in written if any(line.startswith(starts) for line in page.read_text().splitlines())]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


def words(text):
    return " ".join(FREE.sub("#", text).split())


def is_shown(printed, shown):
    parts = re.split(r"^\.\.\.$", shown, flags=re.MULTILINE)
    return bool(re.fullmatch(".*".join(re.escape(words(part)) for part in parts), words(printed)))


def edit(patch):
    header, *lines = patch.splitlines(keepends=True)
    path = Path(header.removeprefix("--- ").strip())
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    assert path.read_text().count(old) == 1, patch
    path.write_text(path.read_text().replace(old, new))


def run(command, last_status):
    """Return what the command prints, and its exit status."""
    if command == "echo $?":
        return str(last_status), 0
    program, *arguments = shlex.split(command)
    if program == "python":
        done = run_python(arguments, Path.cwd(), warm=WARM)
        assert done.returncode == 0, done.stderr
        return done.stderr + done.stdout, 0
    assert program == "mlflow-doctor"
    done = cli(*arguments)
    return click.unstyle(done.output), done.exit_code


def follow(page, skipping=()):
    wrong = []
    status = 0
    for language, block in re.findall(r"^```(console|diff)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "diff":
            edit(block)
            continue
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            if command.startswith(skipping):
                continue
            printed, status = run(command, status)
            if not is_shown(printed, shown):
                wrong.append(f"$ {command}\n{printed}")
    if wrong:
        pytest.fail(f"{page.name} should show:\n" + "".join(wrong), pytrace=False)


@pytest.fixture
def among_the_examples(store, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "*.py"], ["commit", "-m", "Add the examples"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    # What these rules say depends on the machine that runs the tests.
    monkeypatch.setenv("MLFLOW_DOCTOR_IGNORE", "low-disk,small-shared-memory,container-limits")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setattr("mlflow_doctor.render.terminal._PIPED_WIDTH", 120)


@pages_showing("$ ")
def test_commands_print_what_is_shown(page, among_the_examples):
    follow(page, skipping=SLOW_COMMANDS)


@pytest.mark.trial
@pages_showing(*(f"$ {command}" for command in SLOW_COMMANDS))
def test_slow_commands_print_what_is_shown(page, among_the_examples):
    follow(page)


def test_only_numbers_ids_and_dates_may_differ():
    shown = "train.py:18: 1.2 ms in 19fdbdd2 on Dec 31 10:49\n...\nHEALTHY\n"
    printed = "train.py:18: 980 µs in 74496f3b\n  on 2025-01-02\nmore\nHEALTHY\n"
    assert is_shown(printed, shown)
    for wrong in (printed.replace(":18", ":19"), printed.replace("HEALTHY", "WARNING"), printed + "more"):
        assert not is_shown(wrong, shown)


def test_generated_pages_are_fresh():
    for name, generate in runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == generate(), "Run `make docs`."


@pages_with("python")
def test_python_runs(page, among_the_examples):
    namespace = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pages_with("toml")
def test_settings_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "toml"):
        (tmp_path / "pyproject.toml").write_text(block)
        config = Config.load()
        assert (config != Config()) == ("[tool.mlflow-doctor" in block)
        if page.parent.name == "docs":
            Doctor(config.updated({"reference": ()}))


def test_commands_take_the_options_that_are_shown():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mlflow-doctor ")]
    assert len(commands) > 5
    for name, *arguments in commands:
        context = click.Context(main)
        main.get_command(context, name).make_parser(context).parse_args(arguments)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"


def test_every_setting_is_documented():
    text = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in vars(Config()) if f"| `{name}` |" not in text] == []
