"""The mapping between string ids and array indices."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from ctxrec.kernels.arrays import Array, Int32Array

SEPARATOR = "\0"


class Vocabulary:
    def __init__(self, ids: list[str]) -> None:
        self.ids = ids

    def __reduce__(self) -> tuple[Any, ...]:
        return _PackedVocabulary, (self.to_array(),)

    @cached_property
    def index(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, position: int) -> str:
        return self.ids[position]

    def get_indices(self, ids: Sequence[str | None]) -> Int32Array:
        """Returns the index of each of `ids`, or -1 for an unknown one."""
        return np.fromiter(map(self.index.get, ids, repeat(-1)), np.int32, len(ids))  # type: ignore[arg-type]

    def extend(self, ids: Iterable[str]) -> Vocabulary:
        """Returns a vocabulary with the new `ids` appended, so existing indices stay valid."""
        new_ids = sorted(set(ids).difference(self.index))
        if not new_ids:
            return self
        vocabulary = Vocabulary(self.ids + new_ids)
        # Copying the dict is much faster than rebuilding it.
        vars(vocabulary)["index"] = self.index | {
            id_: len(self) + n for n, id_ in enumerate(new_ids)
        }
        return vocabulary

    def to_array(self) -> Array:
        return np.frombuffer(SEPARATOR.join([*self.ids, ""]).encode(), np.uint8)

    @classmethod
    def from_array(cls, array: Array) -> Vocabulary:
        return Vocabulary(_PackedVocabulary(array).ids)


class _PackedVocabulary(Vocabulary):
    """Decodes its ids on first use, since most tasks that load a partition do not read them."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @cached_property
    def ids(self) -> list[str]:  # type: ignore[override]
        return self._array.tobytes().decode().split(SEPARATOR)[:-1]

    def to_array(self) -> Array:
        return self._array
