"""Runs random programs through nvFuser on the mock card, and prints a line of JSON about each.

Its arguments name the programs: `small:7` is seed 7 of programs.py, and `block:7` is that of blocks.py.
"""

import contextlib
import ctypes
import json
import sys
import warnings
from unittest import mock

import torch
from comparing import backpropagate, compiled
from execute.blocks import Block
from execute.programs import program

import explorer
from explorer.execute.nvfuser.safety import gate
from explorer.execute.nvfuser.safety.memory import UnsafeKernel


def small(seed):
    fn, args = program(seed, "cuda")
    args = [arg.requires_grad_() for arg in args]
    backpropagate(compiled(fn, *args, executor="nvfuser", rules=explorer.Rules(single_op=True), backward=True)(*args))


def block(seed):
    made = Block(seed, "cuda")
    made.results(compiled(made.fn, *made.leaves(), made.ids, executor="nvfuser", backward=True))


@contextlib.contextmanager
def watched():
    """Gives a report, which is filled in as kernels are checked and partitions fall back."""
    report, prove_safe = {"proved": 0, "refused": []}, gate.prove_safe

    def noting(call):
        try:
            prove_safe(call)
        except UnsafeKernel as error:
            report["refused"].append(str(error))
            raise
        report["proved"] += 1

    with mock.patch.object(gate, "prove_safe", noting), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", explorer.ExplorerWarning)
        yield report
    report["fell back"] = [str(each.message) for each in seen if each.category is explorer.ExplorerWarning]


def launches():
    """How many kernels of nvFuser's have reached the driver."""
    return ctypes.CDLL(None).mock_launches()


torch.backends.cudnn.enabled = False  # the mock has no cuDNN

if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)  # its thread aborts a process that ends just after a backward
    for name in sys.argv[1:]:
        kind, seed = name.split(":")
        with watched() as report:
            {"small": small, "block": block}[kind](int(seed))
        print(json.dumps({"program": name, **report}), flush=True)
