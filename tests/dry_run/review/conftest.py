import contextlib
import os

import pytest

from mlflow_doctor import Config
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.dry_run.review.listing import MOST_LINES, write_listing
from mlflow_doctor.dry_run.review.reviewing import observe
from tests.dry_run.review import scripts


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def listings_of(folder, source, *arguments):
    """Run the script once, and return a function that gives its listing for a budget."""
    command = [*scripts.laid_out(folder, source), *arguments]
    with inside(folder):
        seen = observe(Launch(command), Config(), lambda activity: None)
    assert seen.trouble is None

    def listing(most_lines=MOST_LINES):
        with inside(folder):
            return write_listing(seen.trace, command, seen.checked, None, most_lines)

    return listing


@pytest.fixture(scope="package")
def ranking(tmp_path_factory):
    return listings_of(tmp_path_factory.mktemp("ranking"), scripts.RANKING)()


@pytest.fixture(scope="package")
def training(tmp_path_factory):
    return listings_of(tmp_path_factory.mktemp("training"), scripts.TRAINING, "--password", "hunter2hunter2")
