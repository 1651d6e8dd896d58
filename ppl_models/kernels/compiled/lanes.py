"""A Numba value that holds ``WIDTH`` float64 numbers, so that a kernel written for one row serves that many at once.

Arithmetic on it compiles to the widest vector instructions that the processor has, and running sums stay in
registers, which Numba's automatic vectoriser cannot arrange for nested loops. A *tile* is a C-ordered scratch array
of shape (rows, WIDTH). ``load8`` and ``store8`` handle a narrow value instead, whose eight lanes hold columns or
states; it has arithmetic only. No access is bounds-checked.

"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ppl_models.kernels.compiled import kernel

WIDTH = 32
_DOUBLE, _INT = ir.DoubleType(), ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)
_SUFFIX = f"v{WIDTH}f64"


class _LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Lanes{width}")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(_DOUBLE, numba_type.width))


_LANES, _EIGHT = _LanesType(WIDTH), _LanesType(8)


def _spread(builder: Any, value: Any, width: int = WIDTH) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.Constant(ir.VectorType(value.type, width), None)
    first = builder.insert_element(empty, value, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, width), None))


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def _define_operator(function: Callable, instruction: str, lanes: _LanesType) -> None:
    pairs = [(lanes, lanes), (lanes, types.float64), (types.float64, lanes)]

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*(_spread(builder, arg, lanes.width) for arg in args), flags=["contract"])

    type_callable(function)(lambda context: lambda a, b: lanes if (a, b) in pairs else None)
    for pair in pairs:
        lower_builtin(function, *pair)(lower)


for _name, _instruction in [("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")]:
    for _prefix, _lanes in itertools.product(["", "i"], [_LANES, _EIGHT]):
        _define_operator(getattr(operator, _prefix + _name), _instruction, _lanes)


def _function(emit: Callable, result: Any = _LANES) -> Any:
    """Make a Numba function of one value from ``emit(builder, vector)``."""

    def typer(typing: Any, x: Any) -> Any:
        return result(x), lambda context, builder, signature, args: emit(builder, _spread(builder, args[0]))

    return intrinsic(typer)


def _power_of_two(builder: Any, exponent: Any) -> Any:
    # Adding 2^52 leaves the biased exponent in the low bits, from where it is shifted into place.
    biased = builder.bitcast(builder.fadd(exponent, _spread(builder, _DOUBLE(2.0**52 + 1023))), _BITS)
    return builder.bitcast(builder.shl(biased, _spread(builder, ir.IntType(64)(52))), _VECTOR)


def _exponent(builder: Any, x: Any) -> Any:
    biased = builder.lshr(builder.bitcast(x, _BITS), _spread(builder, ir.IntType(64)(52)))
    return builder.fsub(builder.sitofp(biased, _VECTOR), _spread(builder, _DOUBLE(1023.0)))


splat = _function(lambda builder, x: x)
sqrt = _function(lambda builder, x: _call(builder, f"llvm.sqrt.{_SUFFIX}", _VECTOR, x))
total = _function(
    lambda builder, x: _call(
        builder, f"llvm.vector.reduce.fadd.{_SUFFIX}", _DOUBLE, _DOUBLE(-0.0), x, fastmath=["reassoc"]
    ),
    types.float64,
)
_round = _function(lambda builder, x: _call(builder, f"llvm.rint.{_SUFFIX}", _VECTOR, x))
_exp2 = _function(_power_of_two)
_floor_log2 = _function(_exponent)


@intrinsic
def if_at_least(typing: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """``yes if a >= b else no`` in each lane. With ``a`` and ``b`` the same value, it tests for not NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, yes, no = (_spread(builder, arg) for arg in args)
        return builder.select(builder.fcmp_ordered(">=", a, b), yes, no)

    return _LANES(a, b, yes, no), emit


def _locate(context: Any, builder: Any, signature: Any, args: Any, start: Any) -> tuple[Any, Any]:
    """The address of ``array[row, start]``, and the mask of the lanes that lie within that row."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    length = builder.extract_value(matrix.shape, 1)
    address = builder.gep(matrix.data, [builder.add(builder.mul(args[1], length), start)])
    positions = ir.Constant(ir.VectorType(length.type, WIDTH), list(range(WIDTH)))
    inside = builder.icmp_signed("<", positions, _spread(builder, builder.sub(length, start)))
    return builder.bitcast(address, _VECTOR.as_pointer()), inside


@intrinsic
def get(typing: Any, tile: Any, row: Any) -> Any:
    """``tile[row]``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_locate(context, builder, signature, args, args[1].type(0))[0], align=8)

    return _LANES(tile, types.intp), emit


@intrinsic
def put(typing: Any, tile: Any, row: Any, value: Any) -> Any:
    """``tile[row] = value``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, _ = _locate(context, builder, signature, args, args[1].type(0))
        builder.store(_spread(builder, args[2]), address, align=8)

    return types.none(tile, types.intp, value), emit


@intrinsic
def read(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """``matrix[row, start : start + WIDTH]``, with zeros past the end of the row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, inside = _locate(context, builder, signature, args, args[2])
        return _call(builder, f"llvm.masked.load.{_SUFFIX}.p0", _VECTOR, address, _INT(8), inside, _VECTOR(None))

    return _LANES(matrix, types.intp, types.intp), emit


@intrinsic
def write(typing: Any, matrix: Any, row: Any, start: Any, value: Any) -> Any:
    """``matrix[row, start : start + WIDTH] = value``, dropping what falls past the end of the row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, inside = _locate(context, builder, signature, args, args[2])
        _call(builder, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), args[3], address, _INT(8), inside)

    return types.none(matrix, types.intp, types.intp, value), emit


@intrinsic
def load8(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """``matrix[row, start : start + 8]``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _ = _locate(context, builder, signature, args, args[2])
        return builder.load(builder.bitcast(address, context.get_value_type(_EIGHT).as_pointer()), align=8)

    return _EIGHT(matrix, types.intp, types.intp), emit


@intrinsic
def store8(typing: Any, matrix: Any, row: Any, start: Any, value: Any) -> Any:
    """``matrix[row, start : start + 8] = value``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, _ = _locate(context, builder, signature, args, args[2])
        builder.store(args[3], builder.bitcast(address, args[3].type.as_pointer()), align=8)

    return types.none(matrix, types.intp, types.intp, value), emit


@intrinsic
def where_positive8(typing: Any, test: Any, value: Any) -> Any:
    """``value if test > 0 else 0`` in each of eight lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered(">", args[0], zeros), args[1], zeros)

    return _EIGHT(test, value), emit


_TAYLOR = np.array([1 / math.factorial(order) for order in range(12, -1, -1)])


@kernel
def exp(x: Any) -> Any:
    """e to the x, for x between -700 and 700."""
    twos = _round(x * 1.4426950408889634)
    rest = x - twos * 0.6931471803691238 - twos * 1.9082149292705877e-10  # log 2 in two parts, to lose no digits
    series = splat(0.0)
    for order in range(len(_TAYLOR)):
        series = series * rest + _TAYLOR[order]
    return series * _exp2(twos)


@kernel
def log(x: Any) -> Any:
    """The natural logarithm, for x up to 1e300. Below 1e-300 it is minus infinity."""
    twos = _floor_log2(x * math.sqrt(2))
    rest = x * _exp2(0.0 - twos)
    ratio = (rest - 1.0) / (rest + 1.0)
    series = splat(0.0)
    for order in range(21, 0, -2):
        series = series * ratio * ratio + 2 / order
    return if_at_least(x, 1e-300, series * ratio + twos * math.log(2), x - math.inf)


@kernel
def aligned_zeros(rows: int, columns: int) -> np.ndarray:
    """A matrix that starts on a cache line."""
    room = np.zeros(rows * columns + 8)
    skip = (8 - np.int64(room.ctypes.data) // 8 % 8) % 8
    return room[skip : skip + rows * columns].reshape(rows, columns)


@kernel
def new_tile(rows: int) -> np.ndarray:
    return aligned_zeros(rows, WIDTH)


@kernel
def gather(x: np.ndarray, rows: np.ndarray, tile: np.ndarray) -> None:
    """Put ``x[rows]`` into the tile, one row of ``x`` to a lane."""
    for j in range(x.shape[1]):
        for lane in range(len(rows)):
            tile[j, lane] = x[np.uint64(rows[lane]), j]
