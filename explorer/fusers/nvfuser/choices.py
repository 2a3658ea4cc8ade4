"""How the three main rules are offered, in the widget and in a saved page alike."""

from typing import Any

# For each rule: its title, and for each value a label and a line of help.
RULE_CHOICES: dict[str, tuple[str, dict[Any, tuple[str, str]]]] = {
    "ops": (
        "Fuser",
        {
            "nvfuser": ("nvFuser today", "nvprims, plus slice, split, cat, pad and more."),
            "nvprims": ("nvprims", "Only the 66 primitives of PyTorch 2.0."),
        },
    ),
    "views": (
        "Views",
        {
            "free": ("free", "Views fuse, but are not compute."),
            "trim": ("trim", "Views at the edge stay eager."),
            "compute": ("compute", "Views count like any other op."),
            "eager": ("eager", "Views never fuse."),
        },
    ),
    "single_op": (
        "Single-op fusion",
        {
            False: ("off", "A partition needs two compute primitives."),
            True: ("on", "One primitive may be a partition alone."),
        },
    ),
}

# The widget offers it only for a program that has a product to pad.
PADDING_CHOICE: tuple[str, dict[Any, tuple[str, str]]] = (
    "Pad products",
    {
        False: ("off", "Odd sizes miss the fastest kernels."),
        True: ("on", "Zeros make odd sizes a multiple of 8."),
    },
)
