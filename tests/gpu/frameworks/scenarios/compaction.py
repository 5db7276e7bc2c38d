"""Requests that fit only once the holes inside pages are given back."""

import random

import numpy as np

from . import MIB, card
from .libraries import load

# What each live block may strand.
PROMISED_BYTES = 4 * MIB
# For what the context takes meanwhile, and for moving pages on a full card.
MARGIN_BYTES = 64 * MIB
LARGEST_BYTES = 128 * MIB

# The size of an array, in MiB.
MIXES = {
    "6_to_22": lambda chance: chance.uniform(6, 22),
    "3_to_9": lambda chance: chance.uniform(3, 9),
    "17_to_47": lambda chance: chance.uniform(17, 47),
    "small_and_large": lambda chance: 2 ** chance.uniform(-2, 7),
}
# Each array is another slice of these, so a page in the wrong place shows.
_NUMBERS = np.arange(LARGEST_BYTES // 4 + MIB, dtype=np.int32)


def _values(number, nbytes):
    return _NUMBERS[number : number + nbytes // 4]


def _upload(name, values):
    library = load(name)
    if name == "cupy":
        return library.cupy.asarray(values)
    return library.torch.from_numpy(values).cuda()


def _every_other_array(name, mix, fill_bytes):
    chance, arrays = random.Random(0), []
    while (fill_bytes := fill_bytes - (nbytes := int(MIXES[mix](chance) * MIB))) > 0:
        arrays.append(_upload(name, _values(len(arrays), nbytes)))
    return dict(list(enumerate(arrays))[::2])


def ask_beside_holes(name, mix, percent=None):
    """Asks for that share of what is unused, or else for all that is promised."""
    import ebbtide

    library, room_bytes = load(name), card.free_bytes()
    kept = _every_other_array(name, mix, int(0.88 * room_bytes))
    unused_bytes = room_bytes - sum(array.nbytes for array in kept.values())
    promised_bytes = unused_bytes - PROMISED_BYTES * len(kept) - MARGIN_BYTES
    asked_bytes = unused_bytes * percent // 100 if percent else promised_bytes
    ebbtide.trim()
    before = ebbtide.stats()
    large = library.try_take(asked_bytes, 2)
    after = ebbtide.stats()
    fits = large is not None and library.intact(large, 2)
    # Compaction stops once a request fits, so only a full card shows what it cannot free.
    fillers = library.take_all(most_mib=1024, least_mib=16)
    stranded_bytes = ebbtide.stats().stranded_bytes
    del fillers
    return {
        "fits": fits,
        "damaged": [
            number
            for number, array in kept.items()
            if not np.array_equal(library.to_host(array), _values(number, array.nbytes))
        ],
        "live_blocks": len(kept) + 1,
        "asked_bytes": asked_bytes,
        "stranded_before_bytes": before.stranded_bytes,
        "stranded_bytes": stranded_bytes,
        "spilled_bytes": after.peak_spilled_bytes,
        "compacted_bytes": after.compacted_bytes - before.compacted_bytes,
        "moving_ms": (after.moving_ns - before.moving_ns) // 10**6,
    }
