"""A SIMD vector of float32 for kernels.

Numba vectorizes a loop over memory, but cannot keep a tile of sums in registers across a loop.
LLVM maps this type to the registers of any CPU. Indices are not checked.
"""

from collections.abc import Callable
from typing import Any, NewType, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ctxrec.kernels.arrays import Float32Array

LANE_COUNT = 16
Vector = NewType("Vector", object)

_IR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)


class _VectorType(numba.types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType(f"float32x{LANE_COUNT}")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _IR_TYPE))


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Returns the address of `matrix[row, column]`, which are the first three `arguments`."""
    matrix_type = signature.args[0]
    matrix = context.make_array(matrix_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, matrix_type, matrix, arguments[1:3])
    return builder.bitcast(pointer, _IR_TYPE.as_pointer())


def _is_float32_matrix(type_: Any) -> bool:
    return bool((type_.dtype, type_.ndim, type_.layout) == (numba.float32, 2, "C"))


def _generate_load(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=4, typ=_IR_TYPE)

    signature = _VECTOR(matrix, numba.intp, numba.intp)
    return (signature, generate) if _is_float32_matrix(matrix) else None


def _generate_store(typing_context: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _get_pointer(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    signature = numba.void(matrix, numba.intp, numba.intp, _VECTOR)
    return (signature, generate) if _is_float32_matrix(matrix) else None


def _generate_broadcast(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.insert_element(_IR_TYPE(None), arguments[0], cgutils.int32_t(0))
        return builder.shuffle_vector(
            vector, vector, ir.VectorType(cgutils.int32_t, LANE_COUNT)(None)
        )

    return _VECTOR(numba.float32), generate


def _generate_multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


load_vector = cast(Callable[[Float32Array, int, int], Vector], intrinsic(_generate_load))
"""Returns `matrix[row, column : column + LANE_COUNT]`."""
store_vector = cast(Callable[[Float32Array, int, int, Vector], None], intrinsic(_generate_store))
"""Sets `matrix[row, column : column + LANE_COUNT]`."""
broadcast = cast(Callable[[float], Vector], intrinsic(_generate_broadcast))
"""Returns a vector with the value in every lane."""
multiply_add = cast(Callable[[Vector, Vector, Vector], Vector], intrinsic(_generate_multiply_add))
"""Returns `left * right + addend`."""
