"""Reads the command line of this process, without the values that could be secret."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from mlflow_doctor.core.evidence.source import Argument
from mlflow_doctor.core.secrets.names import is_secret

_OPTION = re.compile(r"--[A-Za-z][\w.-]{0,60}|-[a-zA-Z]{1,3}")
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z][\w./-]{0,60})=([^=].*)", re.DOTALL)
_NUMBER_OR_SWITCH = re.compile(r"-?(\d{1,7}|\d{0,7}\.\d+)(e[-+]?\d+)?|true|false|none", re.IGNORECASE)
_SUBCOMMAND = re.compile(r"[a-z_-]{1,12}")
_NOT_SCRIPTS = ("ipykernel", "ipykernel_launcher", "colab_kernel_launcher", "IPython", "pytest")
_MOST_WORDS = 200


def program() -> list[str]:
    """Return the words that start this script again, or nothing in a notebook or under `python -c`."""
    main = sys.modules.get("__main__")
    spec = getattr(main, "__spec__", None)
    path = getattr(main, "__file__", "")
    if spec is not None and spec.name.partition(".")[0] not in ("__main__", *_NOT_SCRIPTS):
        script = ["-m", spec.name.removesuffix(".__main__")]
    elif spec is None and str(path).endswith(".py") and sys.argv:
        script = [sys.argv[0]]
    else:
        return []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return ["torchrun", "--nproc-per-node", os.environ.get("LOCAL_WORLD_SIZE", "1"), *script]
    return ["python", *script]


def arguments_of(words: Sequence[str]) -> list[Argument]:
    """Return the words after a script's name as its arguments."""
    arguments: list[Argument] = []
    awaits_value = False
    for word in words[:_MOST_WORDS]:
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment:
            name, value = assignment.groups()
            arguments.append(Argument(name, _if_harmless(name, value), is_joined=True))
        elif _OPTION.fullmatch(word):
            arguments.append(Argument(word))
        elif awaits_value:
            arguments[-1].value = _if_harmless(arguments[-1].name, word)
        elif not arguments and _SUBCOMMAND.fullmatch(word):
            arguments.append(Argument(value=word))
        else:
            arguments.append(Argument(value=_if_harmless("", word)))
        awaits_value = _OPTION.fullmatch(word) is not None
    return arguments


def _if_harmless(name: str, value: str) -> str | None:
    """Return a value that is a number, a switch or a path that exists. Any other could be a password or a sample."""
    if is_secret(name, value):
        return None
    if _NUMBER_OR_SWITCH.fullmatch(value) or os.path.exists(value):
        return value
    return None
