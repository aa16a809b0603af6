"""The stored form of models and catalogues: a JSON header, and plain arrays that it names."""

import json
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from ctxrec.kernels.arrays import Array

FORMAT_VERSION = 2
_ARRAY_KEY = "$array"


def split_arrays(state: Any, arrays: dict[str, Array], path: str = "model") -> Any:
    """Returns `state` as JSON, with its arrays moved into `arrays` under their paths."""
    if isinstance(state, np.ndarray):
        arrays[path] = state
        return {_ARRAY_KEY: path}
    if isinstance(state, dict):
        return {key: split_arrays(part, arrays, f"{path}.{key}") for key, part in state.items()}
    if isinstance(state, list | tuple):
        # Strings skip the call, because a catalogue has millions.
        return [
            part if isinstance(part, str) else split_arrays(part, arrays, f"{path}.{index}")
            for index, part in enumerate(state)
        ]
    return state


def join_arrays(header: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `split_arrays`."""
    if isinstance(header, list):
        return [part if isinstance(part, str) else join_arrays(part, arrays) for part in header]
    if not isinstance(header, dict):
        return header
    if _ARRAY_KEY in header:
        # A read-only array is another Numba type, and would recompile every kernel.
        return np.require(arrays[header[_ARRAY_KEY]], requirements=["C", "W", "E"])
    return {key: join_arrays(part, arrays) for key, part in header.items()}


def write_archive(file: IO[bytes], header: Any, arrays: Mapping[str, Array]) -> None:
    """Writes an `.npz` file, without pickle."""
    np.savez(file, allow_pickle=False, header=np.bytes_(json.dumps(header)), **arrays)


def read_archive(file: IO[bytes]) -> tuple[Any, dict[str, Array]]:
    """The inverse of `write_archive`."""
    with np.load(file) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("header").item()), arrays
