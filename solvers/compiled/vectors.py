"""Short vectors behind pointers. On arrays, slicing and loop set-up cost more than the sums."""

import math
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from solvers.compiled.compiling import function, inlined

Pointer = Any


@intrinsic
def at(_: Any, values: Any, offset: Any) -> Any:
    """A pointer to an entry of a contiguous array, or further along from another pointer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(values, types.Array):
            start = context.make_array(values)(context, builder, start).data
        return builder.gep(start, [args[1]])

    contiguous = getattr(values, "layout", "C") == "C"
    return (types.CPointer(values.dtype)(values, types.intp), generate) if contiguous else None


def _sums(width: int) -> Any:
    """`combine` for the first `width` entries, with the sum kept in one vector register."""

    @intrinsic
    def lanes(_: Any, out: Any, base: Any, factors: Any, rows: Any, stride: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            out, base, factors, rows, stride, count = args
            vector = ir.VectorType(ir.DoubleType(), width)
            zeros = ir.Constant(ir.VectorType(ir.IntType(32), width), None)

            def load(pointer: Any) -> Any:
                return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=8)

            total = cgutils.alloca_once_value(builder, load(base))
            with cgutils.for_range(builder, count) as loop:
                factor = builder.load(builder.gep(factors, [loop.index]))
                first = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
                row = load(builder.gep(rows, [builder.mul(loop.index, stride)]))
                factor = builder.shuffle_vector(first, first, zeros)
                term = builder.fmul(factor, row, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            builder.store(builder.load(total), builder.bitcast(out, vector.as_pointer()), align=8)

        return types.void(out, base, factors, rows, types.intp, types.intp), generate

    return lanes


def _tanhs(width: int) -> Any:
    """tanh in place, from expm1 by its series and five doublings. libm's is not vectorised."""

    @intrinsic
    def lanes(_: Any, values: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = ir.VectorType(ir.DoubleType(), width)
            place = builder.bitcast(args[0], vector.as_pointer())
            add, times = (partial(f, flags=["contract"]) for f in (builder.fadd, builder.fmul))
            x = builder.load(place, align=8)
            for side, limit in ((">", 20.0), ("<", -20.0)):
                x = builder.select(builder.fcmp_ordered(side, x, vector(limit)), vector(limit), x)
            z, e = times(x, vector(1 / 16)), vector(1 / math.factorial(11))
            for power in range(10, 0, -1):
                e = add(times(e, z), vector(1 / math.factorial(power)))
            e = times(e, z)
            for _ in range(5):
                e = times(e, add(e, vector(2.0)))
            builder.store(builder.fdiv(e, add(e, vector(2.0))), place, align=8)

        return types.void(values), generate

    return lanes


_sum_24, _sum_8, _sum_2, _sum_1 = map(_sums, (24, 8, 2, 1))
_tanh_8, _tanh_1 = map(_tanhs, (8, 1))


@inlined
def combine(
    out: Pointer, base: Pointer, factors: Pointer, rows: Pointer, count: int, n: int
) -> None:
    """out = base + factors @ rows, for `count` rows of length `n`."""
    k = _combine_long(out, base, factors, rows, count, n) if n >= 24 else 0
    while k + 8 <= n:
        _sum_8(at(out, k), at(base, k), factors, at(rows, k), n, count)
        k += 8
    while k + 2 <= n:
        _sum_2(at(out, k), at(base, k), factors, at(rows, k), n, count)
        k += 2
    if k < n:
        _sum_1(at(out, k), at(base, k), factors, at(rows, k), n, count)


@function
def _combine_long(
    out: Pointer, base: Pointer, factors: Pointer, rows: Pointer, count: int, n: int
) -> int:
    k = 0
    while k + 24 <= n:
        _sum_24(at(out, k), at(base, k), factors, at(rows, k), n, count)
        k += 24
    return k


@function
def tanh(values: Pointer, n: int) -> None:
    for k in range(0, n - 7, 8):
        _tanh_8(at(values, k))
    for k in range(n - n % 8, n):
        _tanh_1(at(values, k))


@inlined
def copy(out: Pointer, values: Pointer, n: int) -> None:
    combine(out, values, values, values, 0, n)


@inlined
def clear(out: Pointer, n: int) -> None:
    for k in range(n):
        out[k] = 0.0


@function
def factorise(matrix: Pointer, pivots: Pointer, scale: Pointer, n: int) -> bool:
    """LU in place, pivoting on rows over their `scale`. Tells if the determinant is positive."""
    positive = True
    for k in range(n):
        best = k
        for i in range(k + 1, n):
            if abs(matrix[i * n + k]) * scale[best] > abs(matrix[best * n + k]) * scale[i]:
                best = i
        pivots[k] = best
        if best != k:
            _swap(at(matrix, k * n), at(matrix, best * n), n)
            _swap(at(scale, k), at(scale, best), 1)
        positive ^= (best != k) ^ (not matrix[k * n + k] > 0)
        for i in range(k + 1, n):
            share = matrix[i * n + k] = matrix[i * n + k] / matrix[k * n + k]
            if share != 0:
                for j in range(k + 1, n):
                    matrix[i * n + j] -= share * matrix[k * n + j]
    return positive


@function
def substitute(matrix: Pointer, pivots: Pointer, values: Pointer, n: int, width: int) -> None:
    """Solve in place for `values`, (n, width), with a matrix that has been factorised."""
    for k in range(n):
        _swap(at(values, k * width), at(values, int(pivots[k]) * width), width)
    for i in range(n):
        for k in range(i):
            _subtract(at(values, i * width), matrix[i * n + k], at(values, k * width), width)
    for i in range(n - 1, -1, -1):
        for k in range(i + 1, n):
            _subtract(at(values, i * width), matrix[i * n + k], at(values, k * width), width)
        for j in range(width):
            values[i * width + j] /= matrix[i * n + i]


@function
def _swap(first: Pointer, second: Pointer, n: int) -> None:
    for k in range(n):
        first[k], second[k] = second[k], first[k]


@function
def _subtract(out: Pointer, factor: float, values: Pointer, n: int) -> None:
    if factor != 0:
        for k in range(n):
            out[k] -= factor * values[k]
