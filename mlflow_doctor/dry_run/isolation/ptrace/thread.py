"""A thread of the command, while it is stopped in a system call."""

from __future__ import annotations

import ctypes
import errno
import os

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.ptrace.numbers import ARM64, Architecture

_PTRACE_GETREGSET = 0x4204
_PTRACE_SETREGSET = 0x4205
_GENERAL_REGISTERS = 1
_ARM_SYSTEM_CALL = 0x404
_NO_CALL = -1
_RED_ZONE = 128
"""A function may keep data this far below the stack pointer."""
_LONGEST_PATH = 4096


class Thread:
    """Reads and changes the call in which a thread has stopped."""

    def __init__(self, thread_id: int, architecture: Architecture) -> None:
        self.id = thread_id
        self._architecture = architecture
        self._descriptor_of_memory: int | None = None
        self._registers = (ctypes.c_uint64 * architecture.register_count)()
        self._register_vector = _vector(self._registers)
        self._replaced: dict[int, int] = {}
        """The first value of each register that was changed. The program expects to find it there after the call."""
        self._result: int | None = None
        self._stack_top = 0

    def close(self) -> None:
        if self._descriptor_of_memory is not None:
            os.close(self._descriptor_of_memory)

    @property
    def _memory(self) -> int:
        """The thread's memory as a file. It is opened within a call, so that a refusal fails only that call."""
        if self._descriptor_of_memory is None:
            self._descriptor_of_memory = os.open(f"/proc/{self.id}/mem", os.O_RDWR)
        return self._descriptor_of_memory

    def begin_call(self) -> int:
        """Read the call that the thread is about to make, and return its number."""
        self._read_registers()
        self._replaced.clear()
        self._result = None
        self._stack_top = self._registers[self._architecture.stack_register] - _RED_ZONE
        return int(self._registers[self._architecture.number_register])

    @property
    def needs_ending(self) -> bool:
        """Whether the thread must be stopped again when the call returns, for `end_call`."""
        return bool(self._replaced)

    def end_call(self) -> None:
        """Hide from the program that its call was changed."""
        self._read_registers()
        result = self._result
        if result is None:
            result = self._registers[self._architecture.result_register]
        for register, value in self._replaced.items():
            self._registers[register] = value
        self._registers[self._architecture.result_register] = result
        self._write_registers()

    def argument(self, position: int) -> int:
        return int(self._registers[self._architecture.argument_registers[position]])

    def descriptor(self, position: int) -> int:
        """Return an argument that is a C `int`, which may be negative."""
        return ctypes.c_int(self.argument(position)).value

    def path(self, position: int) -> str:
        """Return the string that an argument points to. A null pointer gives an empty one."""
        address = self.argument(position)
        if not address:
            return ""
        text, end, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "")
        return os.fsdecode(text)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory, data, address)

    def set_argument(self, position: int, value: int) -> None:
        register = self._architecture.argument_registers[position]
        self._replaced.setdefault(register, self._registers[register])
        self._registers[register] = value
        self._write_registers()

    def point_argument_at(self, position: int, data: bytes) -> None:
        """Put the data on the unused part of the thread's stack, and make the argument point to it."""
        self._stack_top = (self._stack_top - len(data)) & ~7
        self.write(self._stack_top, data)
        self.set_argument(position, self._stack_top)

    def answer(self, result: int) -> None:
        """Skip the call, and return this result from it. An error is a negative number."""
        self._registers[self._architecture.result_register] = result
        self._set_number(_NO_CALL)

    def answer_after(self, name: str, arguments: dict[int, int], result: int) -> None:
        """Make another call in the place of this one, and then return this result."""
        for position, value in arguments.items():
            self.set_argument(position, value)
        self._set_number(self._architecture.numbers[name])
        self._result = result

    def _set_number(self, number: int) -> None:
        if self._architecture is ARM64:  # Its kernel has read the register already, and keeps the number apart.
            holder = (ctypes.c_uint64 * 1)(number)
            vector = (ctypes.c_uint64 * 2)(ctypes.addressof(holder), ctypes.sizeof(ctypes.c_int))
            linux.call("ptrace", _PTRACE_SETREGSET, self.id, _ARM_SYSTEM_CALL, vector)
        else:
            self._registers[self._architecture.number_register] = number
        self._write_registers()

    def _read_registers(self) -> None:
        linux.call("ptrace", _PTRACE_GETREGSET, self.id, _GENERAL_REGISTERS, self._register_vector)

    def _write_registers(self) -> None:
        linux.call("ptrace", _PTRACE_SETREGSET, self.id, _GENERAL_REGISTERS, self._register_vector)


def _vector(array: ctypes.Array[ctypes.c_uint64]) -> ctypes.Array[ctypes.c_uint64]:
    """Return the `struct iovec` of an array."""
    return (ctypes.c_uint64 * 2)(ctypes.addressof(array), ctypes.sizeof(array))
