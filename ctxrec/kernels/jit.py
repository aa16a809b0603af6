"""Numba decorators, with a disk cache that is invalidated by changes to imported modules."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ctxrec.kernels.arrays import Array
from ctxrec.kernels.disk_cache import VerifiedCache

_SOURCE_ROOT = Path(__file__).parents[2]
_IMPORT_PATTERN = re.compile(r"^from (ctxrec\S*) import (\w*)", re.MULTILINE)


@cache
def compute_source_digest(path: Path) -> str:
    """Returns a digest of the file at `path` and, recursively, of its `ctxrec` imports.

    Numba's cache checks only a kernel's own file, though it compiles in the inlined functions and
    constants of others. Without this digest, an upgrade could run stale machine code.
    """
    source = path.read_text("utf-8")
    digest = hashlib.sha256(source.encode())
    for module, name in _IMPORT_PATTERN.findall(source):
        imported = _SOURCE_ROOT.joinpath(*module.split("."))
        file = imported / name if imported.is_dir() else imported
        digest.update(compute_source_digest(file.with_suffix(".py")).encode())
    return digest.hexdigest()[:12]


# Casts for use in kernels. A single integer type avoids extra specializations, and an unsigned
# index avoids Numba's negative-index check.
i32, i64, u32, u64 = cast(list[Callable[[Any], int]], [np.int32, np.int64, np.uint32, np.uint64])
# The C wrappers are unused, and slow to compile.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Compiles `function` with Numba, releasing the GIL and caching it on disk."""
    # `__qualname__` is part of Numba's cache key.
    function.__qualname__ += f"_{compute_source_digest(Path(function.__code__.co_filename))}"
    dispatcher = numba.njit(**_JIT_OPTIONS, **options)(function)
    dispatcher._cache = VerifiedCache(function)  # in place of `cache=True`
    return cast(F, dispatcher)


def fastmath_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, with reassociation and fused multiply-add, so that sums vectorize."""
    return kernel(function, fastmath={"reassoc", "contract"}, _nrt=False)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compiles `function` to be inlined into other kernels. Python cannot call the result."""
    decorator = numba.njit(**_JIT_OPTIONS, forceinline=True, no_cpython_wrapper=True, _nrt=False)
    return cast(F, decorator(function))


def _generate_prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Emits a cache prefetch of `array[index]`. An out-of-range index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        intrinsic_function = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.prefetch.p0"
        )
        # Arguments: read access, highest locality, data cache.
        builder.call(intrinsic_function, [address, *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return numba.void(array, numba.int64), generate


prefetch = cast(Callable[[Array, int], None], intrinsic(_generate_prefetch))
