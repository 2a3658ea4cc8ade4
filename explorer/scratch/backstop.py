"""The operating system's own ban on writes, for whatever an overlay does not see."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from collections.abc import Sequence

_SYSTEM = ("/dev", "/proc", "/sys")
_SEATBELT = "/usr/bin/sandbox-exec"
_PR_SET_NO_NEW_PRIVS = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def has_landlock() -> bool:
    """Its first version does not count, since it forbids every move from one folder to another."""
    return _landlock_version() >= 2


def forbid_writes_outside(folders: Sequence[str]) -> None:
    """Turn Landlock on, where there is one, for this thread and all that it starts. It cannot be turned off."""
    if not has_landlock():
        return
    on_files = _WRITE_FILE | (_TRUNCATE if _landlock_version() >= 3 else 0)
    on_folders = on_files | _MAKE_AND_REMOVE | _REFER
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0)
    for folder in filter(os.path.isdir, (*folders, *_SYSTEM)):
        descriptor = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", on_folders, descriptor), 0)
        os.close(descriptor)
    for stream in (1, 2):  # /dev/stdout may lead to a file
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", on_files, stream), 0)
    give_up_privileges()
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def confined(command: Sequence[str], folders: Sequence[str]) -> list[str]:
    """The command under macOS's sandbox, where there is one, with the same ban."""
    if not os.path.exists(_SEATBELT):
        return list(command)
    allowed = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in (*folders, "/dev"))
    return [_SEATBELT, "-p", f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})", *command]


def give_up_privileges() -> None:
    """Linux asks this of a thread that restricts itself."""
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _landlock_version() -> int:
    return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def _call(*arguments: int | bytes) -> int:
    return int(ctypes.CDLL(None).syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
