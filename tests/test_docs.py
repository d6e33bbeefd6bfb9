"""The manual must be true: its code runs, its links lead somewhere, and what is generated is fresh."""

import re
import runpy
import shlex

import click
import pytest

from mlflow_doctor import Config, Doctor
from mlflow_doctor.cli.main import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=[str(page.relative_to(ROOT)) for page in found])


def test_generated_pages_are_fresh():
    for name, generate in runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == generate(), "Run `make docs`."


@pages_with("python")
def test_python_runs(page, store, tmp_path):
    for name in ("train.csv", "val.csv"):
        (tmp_path / name).write_text(f"text,label\n{name} is good,1\n{name} is bad,0\n")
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
