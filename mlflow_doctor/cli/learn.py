"""`learn`: write what always held in good runs to a file."""

from __future__ import annotations

from pathlib import Path

import click

from mlflow_doctor.analysis.invariants import file
from mlflow_doctor.analysis.invariants.infer import infer
from mlflow_doctor.cli.options import tracking_uri_option
from mlflow_doctor.cli.output_file import INVARIANTS, OutputFile
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import counted


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. Only an invariants file is replaced. Default: stdout.",
)
@tracking_uri_option
def learn(runs: tuple[str, ...], output: Path | None, tracking_uri: str | None) -> None:
    """Learn invariants from good runs, each given by its id, the start of that, its name or a link.

    Later runs are held to the file through the `reference` setting, or with `scan --reference FILE`.
    """
    destination = None
    if output:
        destination = OutputFile(output, INVARIANTS)

    from mlflow_doctor.tracking.connect import connect
    from mlflow_doctor.tracking.references import ReferenceFinder

    finder = ReferenceFinder(connect(tracking_uri))
    config = Config.load()
    runs = tuple(dict.fromkeys(map(finder.resolve, runs)))
    references = [finder.read(run, config) for run in runs]
    for run, reference in zip(runs, references, strict=True):
        if reference.problem:
            raise InputError(f"{reference.problem}.")
        if not reference.observations:
            raise InputError(f"No PyTorch loop was observed in {run}. Train it again with mlflow-doctor installed.")
    invariants = infer(source for reference in references for source in reference.observations)
    if not invariants:
        raise InputError("Nothing held often enough to be learned. A reference needs about ten optimizer steps.")
    text = file.to_text(invariants, runs)
    if destination is None:
        click.echo(text, nl=False)
        return
    with destination.open() as opened:
        opened.write(text)
    click.echo(f"Wrote {counted(len(invariants), 'invariant')} from {counted(len(runs), 'run')} to {output}.", err=True)
