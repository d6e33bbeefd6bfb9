"""Tracebacks inside an exception's message, such as the one that a DataLoader passes on from its worker."""

import re

_FRAME_AND_CODE = re.compile(r'^(?P<frame>(?P<indent> *)File ".*", line \d+.*)(?:\n(?P=indent) +.*)+', re.MULTILINE)


def without_code(message: str) -> str:
    """Return the message with each frame's file and line, and without the code below it, which we never store."""
    return _FRAME_AND_CODE.sub(r"\g<frame>", message)
