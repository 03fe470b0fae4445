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

_BYTE = ir.IntType(8)

# The system call that asks for the tiles, from Linux's Documentation/arch/x86/xstate.rst.
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


def enable_tiles() -> bool:
    """Ask Linux for the tiles, which it may refuse. Return whether this process can now use them."""
    if not (HAS_BF16 and "+amx-bf16" in FEATURES and sys.platform == "linux"):
        return False
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


def _emit_instruction(builder: Any, name: str, *arguments: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.{name}")
    builder.call(function, arguments)


@intrinsic
def configure(_: Any) -> Any:
    """Give all eight tiles their full size. torch's own kernels may have left others."""
    # The three fields of the 64 bytes that ldtilecfg reads, each padded with zeros.
    palette = bytes([1]).ljust(16, b"\0")
    bytes_a_row = (bytes([64, 0]) * 8).ljust(32, b"\0")  # 16 bits for each tile
    rows = (bytes([TILE]) * 8).ljust(16, b"\0")
    layout = cgutils.make_bytearray(palette + bytes_a_row + rows)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        constant = context.insert_unique_const(builder.module, "tile_layout", layout)
        _emit_instruction(builder, "ldtilecfg", builder.bitcast(constant, cgutils.voidptr_t))

    return types.void(), generate


def _move_tile(instruction: str, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    """Return the signature and the code of an intrinsic that loads or stores a tile."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _, array_value, index_value, _ = values
        start = address(context, builder, types.void(array, index), (array_value, index_value))
        strides = context.make_array(array)(context, builder, array_value).strides
        stride = builder.extract_value(strides, axis.literal_value)
        pointer = builder.bitcast(start, cgutils.voidptr_t)
        _emit_instruction(builder, instruction, _BYTE(tile.literal_value), pointer, stride)

    return types.void(tile, array, index, axis), generate


@intrinsic(prefer_literal=True)
def load_tile(_: Any, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    """Load a tile whose first row starts at `array[index]`, and whose other rows follow along the constant `axis`."""
    return _move_tile("tileloadd64", tile, array, index, axis)


@intrinsic(prefer_literal=True)
def store_tile(_: Any, tile: Any, array: Any, index: Any, axis: Any) -> Any:
    """Store a tile where `load_tile` would read it."""
    return _move_tile("tilestored64", tile, array, index, axis)


@intrinsic(prefer_literal=True)
def zero_tile(_: Any, tile: Any) -> Any:
    """Set every element of a tile to 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _emit_instruction(builder, "tilezero", _BYTE(tile.literal_value))

    return types.void(tile), generate


@intrinsic(prefer_literal=True)
def multiply_tiles(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """Add a @ b to `sums`. Each element of a and b is a pair from `pack_bf16`, and both of its products are added."""
    tile_numbers = [_BYTE(tile.literal_value) for tile in (sums, a, b)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _emit_instruction(builder, "tdpbf16ps", *tile_numbers)

    return types.void(sums, a, b), generate
