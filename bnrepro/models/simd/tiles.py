"""Intel's matrix registers (AMX) for Numba: eight tiles, each of 16 rows of 64 bytes.

A tile is named by a constant from 0 to 7. A kernel calls `configure` first. Nothing here checks bounds.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bnrepro.models.simd.jit import FEATURES
from bnrepro.models.simd.vector import HAS_BF16, address, intrinsic

TILE = 16

_BYTE, _LONG = ir.IntType(8), ir.IntType(64)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's Documentation/arch/x86/xstate.rst


def enable_tiles() -> bool:
    """Whether this process can use them. Linux has it ask first, and may refuse."""
    if not (HAS_BF16 and "+amx-bf16" in FEATURES and sys.platform == "linux"):
        return False
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


def _call(builder: Any, name: str, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}"), arguments)


@intrinsic
def configure(_: Any) -> Any:
    """Give all eight tiles their full size. torch's own kernels may have left others."""
    palette, row_bytes, rows = bytes([1]).ljust(16, b"\0"), bytes([64, 0]) * 8, bytes([TILE]) * 8
    layout = cgutils.make_bytearray(palette + row_bytes.ljust(32, b"\0") + rows.ljust(16, b"\0"))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        constant = context.insert_unique_const(builder.module, "tile_layout", layout)
        _call(builder, "ldtilecfg", builder.bitcast(constant, cgutils.voidptr_t))

    return types.void(), generate


def _move(instruction: str, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = address(context, builder, types.void(array, index), values[1:])
        strides = context.make_array(array)(context, builder, values[1]).strides
        stride = builder.extract_value(strides, axis.literal_value)
        _call(builder, instruction, _BYTE(tile.literal_value), builder.bitcast(start, cgutils.voidptr_t), stride)

    return types.void(tile, array, index, axis), generate


@intrinsic(prefer_literal=True)
def load_tile(_: Any, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    """The first row starts at `array[index]`, and the others follow along the constant `axis`."""
    return _move("tileloadd64", tile, array, index, axis)


@intrinsic(prefer_literal=True)
def store_tile(_: Any, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    return _move("tilestored64", tile, array, index, axis)


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, tile: Any) -> Any:
    return types.void(tile), lambda context, builder, *_: _call(builder, "tilezero", _BYTE(tile.literal_value))


@intrinsic(prefer_literal=True)
def multiply_tiles(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """sums += a @ b. Each element of a and b is a pair from `pack_bf16`, and both of its products are added."""
    numbers = [_BYTE(tile.literal_value) for tile in (sums, a, b)]
    return types.void(sums, a, b), lambda context, builder, *_: _call(builder, "tdpbf16ps", *numbers)
