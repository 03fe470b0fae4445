"""A Numba type for one vector register of float32s, with arithmetic operators.

Numba's own vectoriser does not keep a tile of sums in registers, which is where a matrix product gets its
speed. These operations are plain LLVM vector instructions, so they compile for any CPU.
A scalar operand stands for a vector with that value in every lane. Nothing here checks bounds.

An `@intrinsic` runs while a kernel is compiled. It is given its arguments' types, and returns its signature and a
function that writes its instructions. Kernels call it without the first parameter.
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

_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _in_every_lane(integer: int) -> Any:
    return ir.Constant(_INTS, [integer] * LANES)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(_INTS, lanes))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Return a vector as it is, and a scalar copied into every lane."""
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first_lane = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, first_lane, [0] * LANES)


def _lanewise(emit: Callable[..., Any], *operands: Any, result: Any = _VECTOR) -> tuple[Any, Any]:
    """Return an intrinsic's signature and code, where `emit(builder, *vectors)` writes the instructions."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed_values = zip(values, signature.args, strict=True)
        vectors = [_as_vector(context, builder, value, numba_type) for value, numba_type in typed_values]
        return emit(builder, *vectors)

    return result(*operands), generate


def _llvm(name: str) -> Callable[..., Any]:
    """Return an `emit` that calls LLVM's function of this name on vectors."""

    def emit(builder: Any, *vectors: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, vectors)

    return emit


def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return a vector's pointer to `array[index]`, for an intrinsic whose first two arguments are those."""
    array_type, index_type = signature.args[:2]
    array_value, index_value = values[:2]
    array = context.make_array(array_type)(context, builder, array_value)
    typed_parts = zip(cgutils.unpack_tuple(builder, index_value), index_type, strict=True)
    *row_index, column = [context.cast(builder, part, numba_type, types.intp) for part, numba_type in typed_parts]
    # Vectors lie along the last axis, so its stride is one element even in a view. Saying so frees many registers.
    row_start = cgutils.get_item_pointer(context, builder, array_type, array, [*row_index, cgutils.intp_t(0)])
    return builder.bitcast(builder.gep(row_start, [column]), _FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the LANES floats that start at `array[index]`; `index` is a tuple."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, signature, values), align=4, typ=_FLOATS)

    return _VECTOR(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to the LANES floats that start at `array[index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = _as_vector(context, builder, values[2], signature.args[2])
        builder.store(stored, address(context, builder, signature, values), align=4)

    return types.void(array, index, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` from memory. It may lie past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.bitcast(address(context, builder, signature, values), cgutils.voidptr_t)
        llvm_type = ir.FunctionType(ir.VoidType(), [start.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, llvm_type, "llvm.prefetch.p0")
        builder.call(function, [start, _INT(0), _INT(3), _INT(1)])  # to read, into every cache, as data

    return types.void(array, index), generate


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Any:
    """Return a pointer to a constant number of zeroed vectors. Indexed in short loops, they stay in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, count.literal_value), zfill=True)
        return builder.bitcast(vectors, _FLOATS.as_pointer())

    return types.CPointer(_VECTOR)(count), generate


@intrinsic(prefer_literal=True)
def of_width(_: Any, matrix: Any, width: Any) -> Any:
    """Return the same contiguous matrix, with a width that the compiler knows and so folds into its addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        array.shape = builder.insert_value(array.shape, context.get_constant(types.intp, width.literal_value), 1)
        return array._getvalue()

    if matrix.layout != "C":
        return None  # which Numba reports as a typing error
    return matrix(matrix, width), generate


@intrinsic
def broadcast(_: Any, scalar: Any) -> Any:
    """Return a vector with this value in every lane."""
    return _lanewise(lambda builder, vector: vector, scalar)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, in one instruction where the CPU has it."""
    return _lanewise(_llvm("fmuladd"), a, b, c)


@intrinsic
def pack_bf16(_: Any, a: Any, b: Any) -> Any:
    """Round both to bf16, and put them side by side in each lane."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        # A bf16 is the upper half of a float32. Adding half of its last place first makes cutting it off round.
        rounded_a = builder.add(builder.bitcast(a, _INTS), _in_every_lane(0x8000))
        rounded_b = builder.add(builder.bitcast(b, _INTS), _in_every_lane(0x8000))
        low = builder.lshr(rounded_a, _in_every_lane(16))
        high = builder.and_(rounded_b, _in_every_lane(0xFFFF0000))
        return builder.bitcast(builder.or_(low, high), _FLOATS)

    return _lanewise(emit, a, b)


def _unpack_bf16(builder: Any, pairs: Any) -> tuple[Any, Any]:
    bits = builder.bitcast(pairs, _INTS)
    low = builder.shl(bits, _in_every_lane(16))
    high = builder.and_(bits, _in_every_lane(0xFFFF0000))
    return builder.bitcast(low, _FLOATS), builder.bitcast(high, _FLOATS)


@intrinsic
def fma_or_bf16(_: Any, packed: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `fma` if `packed` is None. Otherwise a and b are from `pack_bf16`, and c gains both pairs' products.

    Numba tells None by its type, so the choice is made while compiling. Without HAS_BF16, the packed form is
    slower than fp32, and is there so that any CPU can test the kernels that use it.
    """

    emit_fma = _llvm("fmuladd")

    def emit_packed(builder: Any, a: Any, b: Any, c: Any) -> Any:
        if not HAS_BF16:
            a_low, a_high = _unpack_bf16(builder, a)
            b_low, b_high = _unpack_bf16(builder, b)
            return emit_fma(builder, a_low, b_low, emit_fma(builder, a_high, b_high, c))
        # LLVM upgrades this older signature, for which llvmlite has the types, to its current one.
        llvm_type = ir.FunctionType(_FLOATS, [_FLOATS, _INTS, _INTS])
        function = cgutils.get_or_insert_function(builder.module, llvm_type, "llvm.x86.avx512bf16.dpbf16ps.512")
        return builder.call(function, [c, builder.bitcast(a, _INTS), builder.bitcast(b, _INTS)])

    emit = emit_fma if packed == types.none else emit_packed
    operands_signature, generate_from_operands = _lanewise(emit, a, b, c)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, *operands = values
        return generate_from_operands(context, builder, operands_signature, operands)

    return _VECTOR(packed, a, b, c), generate


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Return each lane's square root."""
    return _lanewise(_llvm("sqrt"), a)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    """Return each lane's absolute value."""
    return _lanewise(_llvm("fabs"), a)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where a < b, and `otherwise` in the rest, those with a NaN among them."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _lanewise(emit, a, b, then, otherwise)


def _across_lanes(combine: Callable[..., Any], a: Any) -> Any:
    """Return an intrinsic's signature and code that combine all lanes into one float, in pairs."""

    def emit(builder: Any, vector: Any) -> Any:
        half = LANES // 2
        while half:
            partners = _shuffle(builder, vector, [lane ^ half for lane in range(LANES)])
            vector = combine(builder, vector, partners)
            half //= 2
        return builder.extract_element(vector, _INT(0))

    return _lanewise(emit, a, result=types.float32)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """Return the sum of the lanes."""
    return _across_lanes(ir.IRBuilder.fadd, a)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """Return the largest of the lanes that are not NaN."""
    return _across_lanes(_llvm("maxnum"), a)


def _interleaved(builder: Any, a: Any, b: Any) -> list[Any]:
    order = []
    for lane in range(LANES):
        order += [lane, LANES + lane]  # a shuffle numbers b's lanes after a's
    return [builder.shuffle_vector(a, b, ir.Constant(_INTS, half)) for half in (order[:LANES], order[LANES:])]


@intrinsic
def add_totals(_: Any, array: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Add each vector's `total` to the four floats from `array[index]` on. Together they need far fewer shuffles."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, c, d = values[2:]
        a_and_c = builder.fadd(*_interleaved(builder, a, c))
        b_and_d = builder.fadd(*_interleaved(builder, b, d))
        sums = builder.fadd(*_interleaved(builder, a_and_c, b_and_d))  # parts of a, b, c, d, a, b and so on
        while sums.type.count > 4:
            half = sums.type.count // 2
            lanes_type = ir.VectorType(_INT, half)
            lower = builder.shuffle_vector(sums, sums, ir.Constant(lanes_type, list(range(half))))
            upper = builder.shuffle_vector(sums, sums, ir.Constant(lanes_type, list(range(half, 2 * half))))
            sums = builder.fadd(lower, upper)
        place = builder.bitcast(address(context, builder, signature, values), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(place, align=4, typ=sums.type), sums), place, align=4)

    return types.void(array, index, a, b, c, d), generate


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Any:
    """Return the two vectors that hold a[0], b[0], a[1], b[1] and so on."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return cgutils.pack_array(builder, _interleaved(builder, a, b))

    return _lanewise(emit, a, b, result=types.UniTuple(_VECTOR, 2))


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """Return the place of a non-zero integer's lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return word(word), generate


@intrinsic
def bytes_with(_: Any, array: Any, index: Any, bit: Any) -> Any:
    """Return a word whose k-th bit says whether the k-th of the 64 bytes from `array[index]` on has `bit` set."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        llvm_type = ir.VectorType(ir.IntType(8), 64)
        start = builder.bitcast(address(context, builder, signature, values), llvm_type.as_pointer())
        first = builder.insert_element(llvm_type(None), context.cast(builder, values[2], bit, types.uint8), _INT(0))
        everywhere = builder.shuffle_vector(first, first, ir.VectorType(_INT, 64)(None))
        masked = builder.and_(builder.load(start, align=1, typ=llvm_type), everywhere)
        return builder.bitcast(builder.icmp_unsigned("!=", masked, llvm_type(None)), ir.IntType(64))

    return types.uint64(array, index, bit), generate


@intrinsic
def _low_bits_to_exponent(_: Any, a: Any) -> Any:
    """Shift each lane's low bits into the place of a float's exponent."""

    def emit(builder: Any, vector: Any) -> Any:
        shifted = builder.shl(builder.bitcast(vector, _INTS), _in_every_lane(23))
        return builder.bitcast(shifted, _FLOATS)

    return _lanewise(emit, a)


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Compile an operator on vectors straight to its instruction.

    An `overload` would be compiled as a function for each pair of types.
    """

    @type_callable(python_operator)
    def on_vectors(_: Any) -> Any:
        return lambda a, b: _VECTOR if _VECTOR in (a, b) else None

    @lower_builtin(python_operator, _VectorType, _VectorType)
    @lower_builtin(python_operator, _VectorType, types.Number)
    @lower_builtin(python_operator, types.Number, _VectorType)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, generate_lanewise = _lanewise(getattr(ir.IRBuilder, instruction))
        return generate_lanewise(context, builder, signature, values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# Adding this rounds a float32 to a whole number n and leaves n + 127, the exponent of 2^n, in its low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG2_E = 1.4426950408889634


@inline
def exp(x: Vector) -> Vector:
    """Return e^x to about 3e-7 of its value, as 2^n * e^r with a whole n and a small r.

    x is held within +-60, far from the slow subnormal numbers.
    """
    x = if_less(x, -60.0, -60.0, x)
    x = if_less(60.0, x, 60.0, x)
    rounded = fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, 2.1219444005e-4, fma(n, -0.693359375, x))  # x - n ln 2, in two parts to keep its digits
    series = fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 1 / 2)
    exp_r = fma(fma(series, r, 1.0), r, 1.0)  # Taylor's series up to r^6, by Horner's rule
    return exp_r * _low_bits_to_exponent(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    """Return 1 / (1 + e^-x)."""
    odds = exp(x)
    return odds / (1.0 + odds)


@intrinsic
def add_into(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Add a vector to the LANES floats that start at `array[index]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = address(context, builder, signature, values)
        builder.store(builder.fadd(builder.load(place, align=4, typ=_FLOATS), values[2]), place, align=4)

    return types.void(array, index, _VECTOR), generate
