"""What `torch.cuda.get_device_properties` would say of a card that is not there."""

from __future__ import annotations

import types
import uuid
from typing import Any

# By compute capability: the threads that a multiprocessor holds, and its KiB of shared memory.
_MULTIPROCESSORS = {
    (7, 0): (2048, 96),
    (7, 5): (1024, 64),
    (8, 0): (2048, 164),
    (8, 6): (1536, 100),
    (8, 7): (1536, 164),
    (8, 9): (1536, 100),
    (12, 0): (1536, 100),
    (12, 1): (1536, 100),
}
_HOPPER = 2048, 228
_BUS_BITS = 4096


def properties(card: Any) -> types.SimpleNamespace:
    """`card` is a row of the table of cards.

    Clocks are in kHz. The table has none, so they are those from which a library works out the card's own rates.
    """
    major, minor = card.capability
    threads, shared_kib = _MULTIPROCESSORS.get((major, minor), _HOPPER)
    reserved_kib = 1 if major >= 8 else 0  # for each block
    float_units = 128 if (major, minor) > (8, 0) else 64
    return types.SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, card.name),
        major=major,
        minor=minor,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
        xcc_count=None,
        multi_processor_count=card.sms,
        max_threads_per_multi_processor=threads,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        clock_rate=round(card.float_flops / (2 * float_units * card.sms) / 1e3),
        total_memory=card.memory,
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=round(card.bandwidth / (2 * _BUS_BITS / 8) / 1e3),
        L2_cache_size=card.l2_bytes,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=(shared_kib - reserved_kib) << 10,
        shared_memory_per_multiprocessor=shared_kib << 10,
    )
