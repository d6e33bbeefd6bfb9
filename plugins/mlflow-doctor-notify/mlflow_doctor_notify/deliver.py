"""Sends one message to one URL, as a script in a process of its own. Both come as a line of JSON on stdin.

Inside the training process, Apprise and urllib3 would write the URL's secret to the user's debug log, and
composing an e-mail would draw from the global `random`, which changes the training.
"""

import faulthandler
import json
import sys

REJECTED_URL = 3
_LIFETIME = 60


def main() -> int:
    faulthandler.dump_traceback_later(_LIFETIME, exit=True)  # there may be no parent left to end a hung delivery
    request = json.loads(sys.stdin.readline())  # a fork of the parent may hold the pipe open, so no EOF is awaited

    import apprise

    service = apprise.Apprise()
    if not service.add([request["url"]]):
        return REJECTED_URL
    return 0 if service.notify(**request["message"], body_format="text") else 1


if __name__ == "__main__":
    sys.exit(main())
