"""Runs a program under ptrace, so that its native code and its subprocesses see the overlay too.

It needs no privilege. A seccomp filter stops a thread only at the calls that concern files.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection

from explorer.scratch.backstop import give_up_privileges
from explorer.scratch.overlay import Overlay
from explorer.scratch.system_calls import Call, SystemCalls

ALL_THREADS = 0x40000000  # for waitpid

_TRACEME, _CONT, _GETREGS, _SETREGS, _SYSCALL, _SETOPTIONS = 0, 7, 12, 13, 24, 0x4200
# Mark the stops after calls, follow forks, threads and exec, stop at the filter, and kill all if this process dies.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_EVENT_EXEC, _EVENT_SECCOMP, _AFTER_CALL = 4, 7, 0x80 | 5
_Registers = ctypes.c_ulong * 27
_RESULT, _NUMBER, _STACK, _ARGUMENTS = 10, 15, 19, (14, 13, 12, 7, 9, 8)  # places among the registers
_RED_ZONE = 128  # bytes below the stack pointer that a function may be using
_PR_SET_SECCOMP, _FILTER_MODE, _X86_64 = 22, 2, 0xC000003E
_PROBE_SECONDS = 20


class Traced:
    """A child that calls `start`, and all that it starts. They make progress only during `wait`."""

    def __init__(self, start: Callable[[], object], overlay: Overlay) -> None:
        self._calls = SystemCalls(overlay)
        self._replaced: dict[int, list[int]] = {}  # the registers of each thread that is in a redirected call
        self._ptrace = ctypes.CDLL(None).ptrace
        self._ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
        self._is_set_up = False
        self.pid = os.fork()
        if not self.pid:
            try:
                if self._ptrace(_TRACEME, 0, 0, 0) == 0:
                    os.kill(os.getpid(), signal.SIGSTOP)
                    _stop_at(self._calls.handlers)
                    start()
            finally:
                os._exit(1)

    def wait(self, timeout: float) -> int:
        """As that of `subprocess.Popen`."""
        deadline = time.monotonic() + timeout
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        try:
            while (left := deadline - time.monotonic()) > 0:
                thread, status = os.waitpid(-1, os.WNOHANG | ALL_THREADS)
                if not thread:
                    signal.sigtimedwait({signal.SIGCHLD}, left)
                elif os.WIFSTOPPED(status):
                    self._on_stop(thread, os.WSTOPSIG(status), status >> 16)
                elif thread == self.pid:
                    return os.waitstatus_to_exitcode(status)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        raise subprocess.TimeoutExpired("", timeout)

    def _on_stop(self, thread: int, cause: int, event: int) -> None:
        if not self._is_set_up:
            self._ptrace(_SETOPTIONS, thread, 0, _OPTIONS)
            self._is_set_up = True
        if event == _EVENT_SECCOMP:
            self._before_call(thread)
        elif event == _EVENT_EXEC:
            self._replaced.pop(thread, None)
        elif cause == _AFTER_CALL:
            self._after_call(thread)
        is_signal = not event and cause not in (_AFTER_CALL, signal.SIGSTOP)  # each new thread starts with a SIGSTOP
        self._ptrace(_SYSCALL if thread in self._replaced else _CONT, thread, 0, cause if is_signal else 0)

    def _before_call(self, thread: int) -> None:
        registers = _Registers()
        if self._ptrace(_GETREGS, thread, 0, registers):  # it has been killed
            return
        call = Call(thread, [registers[place] for place in _ARGUMENTS])
        try:
            verdict = self._calls.handlers[registers[_NUMBER]](call)
            if isinstance(verdict, dict):
                if verdict:
                    self._replace_arguments(call, registers, verdict)
                return
        except OSError as error:
            verdict = -(error.errno or errno.EIO)
        except OverflowError:
            verdict = -errno.EFAULT
        registers[_NUMBER], registers[_RESULT] = -1, verdict
        self._ptrace(_SETREGS, thread, 0, registers)

    def _replace_arguments(self, call: Call, registers: ctypes.Array, new: dict[int, bytes | int]) -> None:
        before, address = list(registers), registers[_STACK] - _RED_ZONE
        for position, value in new.items():
            if isinstance(value, bytes):
                address -= len(value)
                call.write(address, value)
            registers[_ARGUMENTS[position]] = address if isinstance(value, bytes) else value
        self._ptrace(_SETREGS, call.thread, 0, registers)
        self._replaced[call.thread] = before

    def _after_call(self, thread: int) -> None:
        """Compiled code counts on a call to leave its arguments' registers alone."""
        registers, before = _Registers(), self._replaced.pop(thread)
        self._ptrace(_GETREGS, thread, 0, registers)
        for place in _ARGUMENTS:
            registers[place] = before[place]
        self._ptrace(_SETREGS, thread, 0, registers)


def can_trace(folder: str) -> bool:
    """Try it out in `folder`, since a container, a debugger or an imitation of Linux can break any part of it."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return False

    def move_a_file() -> None:
        os.chdir(real)
        os.mkdir("new")
        os.rename("old", "new/moved")
        with open("new/moved", "a") as file:
            file.write("changed")
        os._exit(0 if os.listdir() == ["new"] and os.path.getsize("new/moved") else 1)

    with tempfile.TemporaryDirectory(dir=folder) as real, tempfile.TemporaryDirectory(dir=folder) as scratch:
        open(os.path.join(real, "old"), "x").close()
        probe = Traced(move_a_file, Overlay(scratch))
        with contextlib.suppress(subprocess.TimeoutExpired):
            return probe.wait(_PROBE_SECONDS) == 0 and os.listdir(real) == ["old"]
        os.kill(probe.pid, signal.SIGKILL)
        return False


def _stop_at(numbers: Collection[int]) -> None:
    """Have the kernel stop this process at these calls, and refuse those that we could not follow."""
    load, if_equal, if_above, answer = 0x20, 0x15, 0x25, 0x06
    allow, trace, unavailable = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, _X86_64), (answer, 0, 0, unavailable), (load, 0, 0, 0)]
    steps += [(if_above, 0, 1, SystemCalls.LAST_KNOWN), (answer, 0, 0, unavailable)]
    for number, action in (dict.fromkeys(numbers, trace) | dict.fromkeys(SystemCalls.UNAVAILABLE, unavailable)).items():
        steps += [(if_equal, 0, 1, number), (answer, 0, 0, action)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    give_up_privileges()
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if ctypes.CDLL(None).prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), program):
        raise OSError("seccomp refused the filter")
