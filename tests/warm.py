"""A Python that imports some libraries once, and then forks for each program that a test would have started afresh.

A fork ends as any Python does, with its exit handlers and its exit status. Its environment arrives after the imports,
so a test of what happens during those needs a new Python.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

ROOT = Path(__file__).parent.parent
_PLAIN_ENVIRONMENT = dict(os.environ)
"""Many tests share the warm process, so it must not inherit the settings of the one that starts it."""


class WarmPython:
    """Runs one fork at a time. It starts when it is first used, and ends with the tests."""

    def __init__(self, *modules):
        self._modules = modules

    @functools.cached_property
    def _connection(self):
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), *self._modules],
                cwd=ROOT,
                env=_PLAIN_ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return ours

    @contextlib.contextmanager
    def fork(self, action, folder, stdout, stderr, environment=os.environ):
        """Call `action` in a fork, which prints to the two files. If it outlasts the block, it is killed."""
        self._connection.send((pickle.dumps(action), folder, stdout, stderr, dict(environment)))
        fork = Fork(self._connection)
        try:
            yield fork
        finally:
            fork.kill()

    def run(self, arguments, folder, environment, timeout):
        """Do as `subprocess.run` would with Python and these arguments, which name a script or, with -m, a module."""
        with tempfile.TemporaryDirectory() as outputs:
            stdout = Path(outputs, "stdout")
            stderr = Path(outputs, "stderr")
            with self.fork(functools.partial(run_as_main, *arguments), folder, stdout, stderr, environment) as fork:
                assert fork.has_ended(timeout), f"it did not end in {timeout} s: {stderr.read_text()}"
            return subprocess.CompletedProcess(arguments, fork.returncode, stdout.read_text(), stderr.read_text())


class Fork:
    """A child of the warm process, which sends first its id and then its exit status."""

    def __init__(self, connection):
        self._connection = connection
        self._pid = connection.recv()
        self.returncode = None

    def has_ended(self, timeout):
        if self.returncode is None and self._connection.poll(timeout):
            self.returncode = self._connection.recv()
        return self.returncode is not None

    def kill(self):
        if not self.has_ended(timeout=0):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self.has_ended(timeout=None)


def run_as_main(first, *others):
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    if first == "-m":
        sys.path[:1] = [os.getcwd(), *folders]
        sys.argv = list(others)
        runpy.run_module(others[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[:1] = [os.path.dirname(first), *folders]
        sys.argv = [first, *others]
        runpy.run_path(first, run_name="__main__")


def _wait_to_be_a_fork(connection):
    """Fork for each request. Only the forks return, each with its request."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            sys.exit()
        child = os.fork()
        if not child:
            return request
        connection.send(child)
        _, status = os.waitpid(child, 0)
        connection.send(os.waitstatus_to_exitcode(status))


def _main(descriptor, *modules):
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # The probe would look through all that has been imported, in each fork.
    with Connection(int(descriptor)) as connection:
        action, folder, stdout, stderr, environment = _wait_to_be_a_fork(connection)

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        with open(path, "a") as file:
            os.dup2(file.fileno(), stream.fileno())
    pickle.loads(action)()


if __name__ == "__main__":
    _main(*sys.argv[1:])
