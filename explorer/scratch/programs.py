"""Which other programs may be started where their writes cannot be redirected."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence

_ONLY_READ = re.compile(
    r"(cat|clear|cls|cut|df|du|echo|false|file|free|getconf|grep|head|hostname|id|ls|lscpu|nproc|nvidia-smi|ps|pwd"
    r"|sleep|sw_vers|tail|true|uname|ver|wc|which|whoami|ldconfig -p|sysctl -n|\S+ --version"
    r"|git (branch --show-current|describe|diff|log|ls-files|rev-parse|show|status|version))( |$)"
)
_HARMLESS_REDIRECTION = re.compile(r"\d?>\s*(/dev/null|&\d|NUL)(?![\w./])")
_SKIPS_STARTUP = re.compile(r"-[a-zA-Z]*[IES]")


def commands_in(words: str | Sequence[str]) -> list[list[str]] | None:
    """Each command of a shell's line, or the one that is given. None if the shell itself may write."""
    if not isinstance(words, str):
        is_shell = len(words) > 2 and os.path.basename(words[0]) in ("sh", "bash") and words[1] == "-c"
        return commands_in(words[2]) if is_shell else [list(words)]
    line = _HARMLESS_REDIRECTION.sub("", words)
    if re.search(r"[>`(]", line):
        return None
    try:
        return [command for part in re.split(r"[|&;\n]", line) if (command := shlex.split(part, posix=os.sep == "/"))]
    except ValueError:  # an operator within quotes
        return None


def only_reads(command: Sequence[str]) -> bool:
    line = " ".join([os.path.basename(command[0]).removesuffix(".exe"), *command[1:]])
    return bool(_ONLY_READ.match(line)) and "--output" not in line


def is_this_python(command: Sequence[str]) -> bool:
    """Whether it is this interpreter, or a script for it, and will import sitecustomize."""
    program = shutil.which(command[0].strip('"'))
    if program is None:
        return False
    with open(program, "rb") as file:
        first = os.fsdecode(file.readline(1024))
    if first.startswith("#!"):
        command = first[2:].split()
        program = command[0]
    options = command[1 : next((at for at, word in enumerate(command) if at and word[:1] != "-"), None)]
    return (
        os.path.exists(program)
        and os.path.samefile(program, sys.executable)
        and not any(map(_SKIPS_STARTUP.match, options))
    )
