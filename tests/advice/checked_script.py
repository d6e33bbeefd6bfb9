"""Gives `forking.checked` one training: the script that a variable of the environment names."""

import os
import runpy

VARIABLE = "SCRIPT_TO_CHECK"


def _run():
    runpy.run_path(os.environ[VARIABLE], run_name="__main__")


MISTAKES = {"script": (_run,)}
LOOK_ALIKES = {}
