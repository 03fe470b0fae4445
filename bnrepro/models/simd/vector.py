"""A Numba type for one vector register of float32s, with arithmetic operators.

Numba's own vectoriser does not keep a tile of sums in registers, which is where a matrix product gets its
speed. These operations are plain LLVM vector instructions, so they compile for any CPU.
A scalar operand stands for a vector with that value in every lane. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from bnrepro.models.simd.jit import FEATURES, inline

# Wider than the hardware's registers, a tile of sums would spill to memory.
LANES = 16 if "+avx512f" in FEATURES else 8
HAS_BF16 = "+avx512bf16" in FEATURES

intrinsic: Any = numba.extending.intrinsic  # callers leave out the first parameter, which its type does not say
Vector = Any  # for annotations: the values exist only inside compiled code

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_INTS, lanes))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first_lane = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, first_lane, [0] * LANES)


def _lanewise(emit: Callable[..., Any], *operands: Any, result: Any = _VECTOR) -> tuple[Any, Any]:
    """An intrinsic's signature and code, where `emit(builder, *vectors)` writes the instructions."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    return result(*operands), generate


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *vectors: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, vectors)

    return emit


def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    parts = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    # Vectors lie along the last axis, so its stride is one element even in a view. Saying so frees many registers.
    row = cgutils.get_item_pointer(context, builder, array_type, array, [*index[:-1], cgutils.intp_t(0)])
    return builder.bitcast(builder.gep(row, index[-1:]), _FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The LANES floats that start at `array[index]`; `index` is a tuple."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, signature, values), align=4, typ=_FLOATS)

    return _VECTOR(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = _as_vector(context, builder, values[2], signature.args[2])
        builder.store(stored, address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` from memory. It may lie past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.bitcast(address(context, builder, signature, values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [start, _INT(0), _INT(3), _INT(1)])  # to read, into every cache, as data

    return types.void(array, index), generate


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """A pointer to a constant number of zeroed vectors. Indexed in short loops, they stay in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, count.literal_value), zfill=True)
        return builder.bitcast(vectors, _FLOATS.as_pointer())

    return types.CPointer(_VECTOR)(count), generate


@intrinsic(prefer_literal=True)
def of_width(_: Any, matrix: Any, width: Any) -> Any:
    """The same contiguous matrix, with a width that the compiler knows and so folds into its addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        array.shape = builder.insert_value(array.shape, context.get_constant(types.intp, width.literal_value), 1)
        return array._getvalue()

    return (matrix(matrix, width), generate) if matrix.layout == "C" else None


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    return _lanewise(lambda builder, vector: vector, scalar)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""
    return _lanewise(_llvm("fmuladd"), a, b, c)


@intrinsic
def pack_bf16(_: Any, a: Any, b: Any) -> Any:
    """Round both to bf16, and put them side by side in each lane."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        half, shift, upper = (ir.Constant(_INTS, [value] * LANES) for value in (0x8000, 16, 0xFFFF0000))
        low, high = (builder.add(builder.bitcast(vector, _INTS), half) for vector in (a, b))
        return builder.bitcast(builder.or_(builder.lshr(low, shift), builder.and_(high, upper)), _FLOATS)

    return _lanewise(emit, a, b)


def _unpacked(builder: Any, pairs: Any) -> list[Any]:
    bits = builder.bitcast(pairs, _INTS)
    halves = builder.shl(bits, _INTS([16] * LANES)), builder.and_(bits, _INTS([0xFFFF0000] * LANES))
    return [builder.bitcast(half, _FLOATS) for half in halves]


@intrinsic
def fma_or_bf16(_: Any, packed: Any, a: Any, b: Any, c: Any) -> Any:
    """`fma` if `packed` is None. Otherwise a and b are from `pack_bf16`, and c gains both pairs' products.

    Numba tells None by its type, so the choice is made while compiling. Without HAS_BF16, the packed form is
    slower than fp32, and is there so that any CPU can test the kernels that use it.
    """

    def emit_packed(builder: Any, a: Any, b: Any, c: Any) -> Any:
        if not HAS_BF16:
            (a_low, a_high), (b_low, b_high) = _unpacked(builder, a), _unpacked(builder, b)
            return _llvm("fmuladd")(builder, a_low, b_low, _llvm("fmuladd")(builder, a_high, b_high, c))
        # LLVM upgrades this older signature, for which llvmlite has the types, to its current one.
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _INTS, _INTS])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(function, [c, builder.bitcast(a, _INTS), builder.bitcast(b, _INTS)])

    signature, emit_code = _lanewise(_llvm("fmuladd") if packed == types.none else emit_packed, a, b, c)
    return _VECTOR(packed, a, b, c), lambda context, builder, _, values: emit_code(
        context, builder, signature, values[1:]
    )


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(_llvm("sqrt"), a)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, and `otherwise` in the rest, those with a NaN among them."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _lanewise(emit, a, b, then, otherwise)


def _across_lanes(combine: Callable[..., Any], a: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        half = LANES // 2
        while half:
            vector = combine(builder, vector, _shuffle(builder, vector, [lane ^ half for lane in range(LANES)]))
            half //= 2
        return builder.extract_element(vector, _INT(0))

    return _lanewise(emit, a, result=types.float32)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""
    return _across_lanes(ir.IRBuilder.fadd, a)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """Of the lanes that are not NaN."""
    return _across_lanes(_llvm("maxnum"), a)


def _interleaved(builder: Any, a: Any, b: Any) -> list[Any]:
    order = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return [builder.shuffle_vector(a, b, ir.Constant(_INTS, half)) for half in (order[:LANES], order[LANES:])]


@intrinsic
def add_totals(_: Any, array: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add each vector's `total` to the four floats from `array[index]` on. Together they need far fewer shuffles."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, c, d = values[2:]
        even, odd = builder.fadd(*_interleaved(builder, a, c)), builder.fadd(*_interleaved(builder, b, d))
        sums = builder.fadd(*_interleaved(builder, even, odd))  # parts of a, b, c, d, a, b and so on
        while (half := sums.type.count // 2) >= 4:
            halves = (ir.Constant(ir.VectorType(_INT, half), list(range(first, first + half))) for first in (0, half))
            sums = builder.fadd(*[builder.shuffle_vector(sums, sums, lanes) for lanes in halves])
        place = builder.bitcast(address(context, builder, signature, values), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(place, align=4, typ=sums.type), sums), place, align=4)

    return types.void(array, index, a, b, c, d), generate


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Any:
    """The two vectors that hold a[0], b[0], a[1], b[1] and so on."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return cgutils.pack_array(builder, _interleaved(builder, a, b))

    return _lanewise(emit, a, b, result=types.UniTuple(_VECTOR, 2))


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The place of a non-zero integer's lowest set bit."""
    return word(word), lambda context, builder, signature, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def bytes_with(_: Any, array: Any, index: Any, bit: Any) -> Any:
    """A word whose k-th bit says whether the k-th of the 64 bytes from `array[index]` on has `bit` set."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), 64)
        start = builder.bitcast(address(context, builder, signature, values), kind.as_pointer())
        first = builder.insert_element(kind(None), context.cast(builder, values[2], bit, types.uint8), _INT(0))
        everywhere = builder.shuffle_vector(first, first, ir.VectorType(_INT, 64)(None))
        masked = builder.and_(builder.load(start, align=1, typ=kind), everywhere)
        return builder.bitcast(builder.icmp_unsigned("!=", masked, kind(None)), ir.IntType(64))

    return types.uint64(array, index, bit), generate


@intrinsic
def _low_bits_to_exponent(_: Any, a: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        shifted = builder.shl(builder.bitcast(vector, _INTS), ir.Constant(_INTS, [23] * LANES))
        return builder.bitcast(shifted, _FLOATS)

    return _lanewise(emit, a)


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Straight to its instruction. An `overload` would be compiled as a function for each pair of types."""

    @type_callable(python_operator)
    def on_vectors(_: Any) -> Any:
        return lambda a, b: _VECTOR if _VECTOR in (a, b) else None

    @lower_builtin(python_operator, _VectorType, _VectorType)
    @lower_builtin(python_operator, _VectorType, types.Number)
    @lower_builtin(python_operator, types.Number, _VectorType)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(getattr(ir.IRBuilder, instruction))[1](context, builder, signature, values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# Adding this rounds a float32 to a whole number n and leaves n + 127, the exponent of 2^n, in its low bits.
_ROUNDER = 1.5 * 2**23 + 127


@inline
def exp(x: Vector) -> Vector:
    """e^x to about 3e-7 of its value. x is held within +-60, far from the slow subnormal numbers."""
    x = if_less(x, -60.0, -60.0, x)
    x = if_less(60.0, x, 60.0, x)
    rounded = fma(x, 1.4426950408889634, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, 2.1219444005e-4, fma(n, -0.693359375, x))  # x - n ln 2, in two parts to keep its digits
    series = fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 1 / 2)
    return fma(fma(series, r, 1.0), r, 1.0) * _low_bits_to_exponent(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    odds = exp(x)
    return odds / (1.0 + odds)


@intrinsic
def add_into(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = address(context, builder, signature, values)
        builder.store(builder.fadd(builder.load(place, align=4, typ=_FLOATS), values[2]), place, align=4)

    return types.void(array, index, _VECTOR), generate
