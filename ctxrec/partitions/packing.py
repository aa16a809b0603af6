"""Packs a value into one array, from which its arrays are read back without a copy."""

import pickle
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Packed = NDArray[np.int64]
"""The frame count, each frame's byte count, then the frames. Its dtype keeps them aligned."""
_WORD_BYTES = 8


def pack(value: object) -> Packed:
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    frames = [memoryview(header), *(buffer.raw() for buffer in buffers)]
    sizes = [len(frame) for frame in frames]
    offsets = _get_offsets(sizes)
    packed = np.zeros(offsets[-1] // _WORD_BYTES, np.int64)
    packed[: len(sizes) + 1] = len(sizes), *sizes
    for offset, frame in zip(offsets, frames, strict=False):
        packed.view(np.uint8)[offset : offset + len(frame)] = frame
    return packed


def unpack(packed: Packed) -> Any:
    # Numba would compile each kernel again for unaligned or read-only arrays.
    packed = np.require(packed, requirements=["ALIGNED", "WRITEABLE"])
    sizes, data = packed[1 : packed[0] + 1].tolist(), packed.view(np.uint8).data
    offsets = _get_offsets(sizes)
    header, *frames = (data[o : o + size] for o, size in zip(offsets, sizes, strict=False))
    return pickle.loads(header, buffers=frames)


def _get_offsets(sizes: list[int]) -> list[int]:
    """Returns the byte offset of each frame, and the total size."""
    padded_sizes = (size + -size % _WORD_BYTES for size in sizes)
    return list(accumulate(padded_sizes, initial=_WORD_BYTES * (len(sizes) + 1)))
