"""Starts the command under ptrace, and serves its stopped calls until all its processes have gone."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.layout import KERNEL_FOLDERS, Layout
from mlflow_doctor.dry_run.isolation.ptrace import confinement
from mlflow_doctor.dry_run.isolation.ptrace.calls import Redirector, handlers
from mlflow_doctor.dry_run.isolation.ptrace.layer import Layer
from mlflow_doctor.dry_run.isolation.ptrace.numbers import this_architecture
from mlflow_doctor.dry_run.isolation.ptrace.thread import Thread
from mlflow_doctor.dry_run.isolation.way import Way

_PTRACE_CONT = 7
_PTRACE_SYSCALL = 24
_PTRACE_SEIZE = 0x4206
_PTRACE_LISTEN = 0x4208

_MARK_CALL_STOPS = 0x1
_TRACE_NEW_PROCESSES_AND_THREADS = 0x2 | 0x4 | 0x8
_TRACE_EXEC = 0x10
_TRACE_SECCOMP = 0x80
_KILL_IF_WE_DIE = 0x100000
_OPTIONS = _MARK_CALL_STOPS | _TRACE_NEW_PROCESSES_AND_THREADS | _TRACE_EXEC | _TRACE_SECCOMP | _KILL_IF_WE_DIE

_EVENT_EXEC = 4
_EVENT_SECCOMP = 7
_EVENT_STOP = 128
_CALL_RETURNED = 0x85
"""SIGTRAP with the mark of a system call."""
_WAIT_FOR_THREADS_TOO = 0x40000000


class Tracer(Way):
    """The way that needs no privilege. Docker has allowed a process to trace its children since version 19.03."""

    name = "ptrace"

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._saved_changes = Path(layout.scratch, "changes.pickle")
        earlier = None
        if self._saved_changes.exists():
            earlier = pickle.loads(self._saved_changes.read_bytes())
        self._layer = Layer(layout, earlier)
        self._handlers = handlers(Redirector(layout, self._layer))
        self._threads: dict[int, Thread] = {}

    def start(self, command: Sequence[str]) -> int:
        self._architecture = this_architecture()
        self._names = {number: name for name, number in self._architecture.numbers.items()}
        if shutil.which(command[0]) is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

        traced, say_traced = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(say_traced)
            self._become(command, traced)
        try:
            linux.call("ptrace", _PTRACE_SEIZE, self._pid, 0, _OPTIONS)
            os.write(say_traced, b"!")
        finally:
            os.close(say_traced)
        # We keep a descriptor for each of the command's threads.
        _, most_files = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most_files, most_files))
        return self._pid

    def wait(self) -> int:
        while True:
            thread_id, status = self._serve_next()
            if thread_id == self._pid and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)

    def finish(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                self._serve_next()
        self._saved_changes.write_bytes(pickle.dumps(self._layer.root))

    def _become(self, command: Sequence[str], traced: int) -> NoReturn:
        """Confine this new process, and replace it with the command."""
        try:
            if not os.read(traced, 1):
                os._exit(126)
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a new program would too.
                signal.signal(number, signal.SIG_DFL)
            psutil.Process().rlimit(psutil.RLIMIT_CORE, (0, 0))  # The kernel writes a core dump with no system call.

            confinement.give_up_privileges()
            if not self.layout.has_real_root:
                confinement.deny_writes_outside([self.layout.scratch, *KERNEL_FOLDERS, *self.layout.shared])
            confinement.stop_at(self._handlers, self._architecture)
            os.execvp(command[0], list(command))
        except BaseException as error:
            print(f"Cannot start {command[0]}: {error}", file=sys.stderr, flush=True)
        os._exit(126)

    def _serve_next(self) -> tuple[int, int]:
        """Wait for a thread to stop or end, let it go on, and return its id and its status."""
        thread_id, status = os.waitpid(-1, _WAIT_FOR_THREADS_TOO)
        if not os.WIFSTOPPED(status):
            self._forget(thread_id)
            return thread_id, status
        with contextlib.suppress(ProcessLookupError):  # It was killed while it was stopped.
            self._resume(thread_id, os.WSTOPSIG(status), event=status >> 16)
        return thread_id, status

    def _resume(self, thread_id: int, stop_signal: int, event: int) -> None:
        request = _PTRACE_CONT
        delivered = 0
        if event == _EVENT_SECCOMP:
            if self._begin_call(thread_id):
                request = _PTRACE_SYSCALL
        elif stop_signal == _CALL_RETURNED:
            self._threads[thread_id].end_call()
        elif event == _EVENT_EXEC:
            self._forget(thread_id)  # The new program has new memory.
        elif event == _EVENT_STOP and stop_signal != signal.SIGTRAP:
            request = _PTRACE_LISTEN  # The process was stopped by a signal, and stays so until it is continued.
        elif not event:
            delivered = stop_signal
        linux.call("ptrace", request, thread_id, 0, delivered)

    def _begin_call(self, thread_id: int) -> bool:
        """Redirect the call, and return whether the thread must stop again at its end."""
        if thread_id not in self._threads:
            self._threads[thread_id] = Thread(thread_id, self._architecture)
        thread = self._threads[thread_id]
        handler = self._handlers[self._names[thread.begin_call()]]
        try:
            handler(thread)
        except OSError as error:
            thread.answer(-(error.errno or errno.EIO))
        return thread.needs_ending

    def _forget(self, thread_id: int) -> None:
        thread = self._threads.pop(thread_id, None)
        if thread is not None:
            thread.close()
