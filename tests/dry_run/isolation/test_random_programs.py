"""Under `check`, a random program sees what it would have seen for real, and changes nothing."""

import json
import os
import subprocess
import sys

import pytest

from tests.dry_run.isolation import programs
from tests.support import cli

SEEDS = range(int(os.environ.get("ISOLATION_PROGRAMS", 40)))


def make_trees(folder):
    for seed in SEEDS:
        programs.make_tree(folder / str(seed) / "tree", seed)
    return folder


@pytest.fixture(scope="module")
def seen_for_real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, programs.__file__, make_trees(folder / "trees"), folder / "seen.json"], check=True)
    return json.loads((folder / "seen.json").read_text())


def test_the_programs_do_change_their_trees(seen_for_real, tmp_path):
    make_trees(tmp_path)
    changed = [
        seed for seed in SEEDS if programs.snapshot(tmp_path / str(seed) / "tree") != seen_for_real[str(seed)][-1]
    ]
    assert len(changed) > 0.9 * len(SEEDS)


def test_a_program_reads_back_its_changes_and_leaves_none(on_machine, seen_for_real, tmp_path):
    trees = make_trees(tmp_path / "trees")
    before = programs.snapshot(trees, with_times=True)
    command = [sys.executable, programs.__file__, trees, tmp_path / "out" / "seen.json"]

    done = on_machine(cli, "check", "--allow-write", tmp_path / "out", "--", *command)

    assert programs.snapshot(trees, with_times=True) == before
    assert "exited with status 0" in done.stderr
    seen = json.loads((tmp_path / "out" / "seen.json").read_text())
    for seed, expected in seen_for_real.items():
        for step, real_step in zip(seen[seed], expected, strict=True):
            assert step == real_step, f"program {seed}"
