"""Made-up GPU results, for the code that shows and stores them."""

from explorer.results.sweep import Sweep, SweepPoint
from explorer.results.timings import Timings
from explorer.results.values import Agreement, Hardware, PartitionTiming, Row, Stat, TimedKernel

US = 1e-6
CARD = Hardware("cuda", "Made-up GPU", {"torch": "2.10.0"}, 2e12)
MATCH = Agreement("match", 2e-3, 2e-2, "Compared.", {"outputs": 2e-3})
WRONG = Agreement("wrong", 0.5, 2e-2, "output differs from eager's by 5.0e-01 of its norm.")
FUSED_KERNEL = TimedKernel("nvfuser_inner_persistent_f0_c1_r0_g0", 0, 125 * US)
FUSED = PartitionTiming(
    "forward", 0, ("mul", "add", "tanh", "mul_1"), "fused", 200_000_000, 125 * US, 600 * US, (FUSED_KERNEL,), 5, 0.8
)
FALLBACK = PartitionTiming(
    "backward", 1, ("sum_1",), "fallback", 1000, 90 * US, 90 * US, error="Boom\nmore", repro="pass"
)


def stat(microseconds, noise=0.02):
    return Stat(microseconds * US, microseconds * US * (1 - noise), microseconds * US * (1 + noise), 15)


def row(label, microseconds, kind="fused", **fields):
    kernels = (FUSED_KERNEL,)
    if kind == "eager":
        kernels = tuple(
            TimedKernel(name, 125 * US * at, 120 * US) for at, name in enumerate(["mul", "add", "tanh", "add", "mul"])
        )
    defaults = {
        "executor": "nvfuser" if kind == "fused" else kind,
        "wall": stat(microseconds + 20),
        "kernel": stat(microseconds),
        "kernel_count": len(kernels),
        "timeline": kernels,
        "agreement": None if kind == "eager" else MATCH,
        "predicted_bytes": {"eager": 1_000_000_000, "fused": 200_000_000}.get(kind),
        "partitions": (FUSED,) if kind == "fused" else (),
    }
    return Row(label, kind, **defaults | fields)


def timings(*rows, eager=None, **fields):
    defaults = {
        "program": "gelu",
        "inputs": "bf16[8192, 4096]",
        "fingerprint": "f",
        "date": "2026-01-02",
        "floor_bytes": 200_000_000,
    }
    rows = rows or (row("nvfuser: default rules", 125),)
    return Timings((eager or row("eager", 600, "eager"), *rows), **{"hardware": CARD} | defaults | fields)


def troubled(**fields):
    return timings(
        row("nvfuser: default rules", 125),
        row("nvfuser: views=trim, fast_math", 100, agreement=WRONG),
        row("nvfuser: ops=nvprims, single_op, views=eager", 300, partitions=(FUSED, FALLBACK)),
        row("torch.compile", 127, "torch.compile"),
        **fields,
    )


def sweep(sizes=(1, 4, 16, 64, 256, 1024, 4096, 16384)):
    """A fused call takes 20 µs, or 0.05 µs for each unit of size if that is more."""

    def point(size):
        eager = row("eager", 2 + size / 4, "eager", wall=stat(max(40, size / 4)))
        fused = row("nvfuser: default rules", 1 + size / 20, wall=stat(max(20, size / 20)))
        return SweepPoint(size, timings(fused, eager=eager, floor_bytes=80_000 * size))

    return Sweep(tuple(map(point, sizes)))
