"""Reductions, scans, sorting, and the normalizations built on reductions."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import tir
from relay_like.ir.expr import Expr, Op, TensorType
from relay_like.ops import elementwise
from relay_like.ops.axes import normalize_axes, normalize_axis, replace_item
from relay_like.ops.movement import make_loop_axes
from relay_like.ops.views import Index, reshape
from tir import sizes
from tir.ir.dtypes import FLOATS, HALF_FLOATS
from tir.ir.layout import Shape

Axes = int | Iterable[int] | None


def _define_reduction(
    name: str, combine: str, shape: Shape, axes: tuple[int, ...], term: Callable[[Index], tir.Expr]
) -> Callable[[Index], tir.Expr]:
    """Define a stage that reduces `term` over `axes` by `combine`.

    Return a function that reads the stage at an index into the unreduced `shape`.
    """
    output_axes = [axis for axis in range(len(shape)) if axis not in axes]
    reduction_axes = {axis: tir.axis(f"r{axis}", shape[axis]) for axis in axes}

    def compute_element(*index: tir.Expr) -> tir.Expr:
        full_index = reduction_axes | dict(zip(output_axes, index, strict=True))
        return tir.reduce(
            combine, term(tuple(full_index[k] for k in range(len(shape)))), *reduction_axes.values()
        )

    stage = tir.compute(name, tuple(shape[axis] for axis in output_axes), compute_element)
    return lambda index: stage[tuple(index[axis] for axis in output_axes)]


def _promote_float16(value: tir.Expr) -> tir.Expr:
    """Cast `value` to float32 if it is a 16-bit float, which is too imprecise to accumulate in."""
    return tir.cast(value, "float32") if value.dtype in HALF_FLOATS else value


@dataclass(frozen=True)
class Reduce(Op):
    """A reduction over `axes`, which remain in the result with extent 1."""

    name = "reduce"

    combine: str
    axes: tuple[int, ...]

    def infer_type(self, *args: TensorType) -> TensorType:
        (x,) = args
        self.check_condition(
            x.dtype != "bool" or self.combine in ("max", "min"),
            "dtype bool is unsupported; cast the operand",
        )
        return TensorType(tuple(1 if k in self.axes else n for k, n in enumerate(x.shape)), x.dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        read_reduced = _define_reduction(
            "total", self.combine, x.shape, self.axes, lambda i: _promote_float16(x[i])
        )
        return tir.compute(self.name, result.shape, lambda *i: tir.cast(read_reduced(i), x.dtype))


@dataclass(frozen=True)
class PrefixScan(Op):
    """An inclusive scan along `axis`."""

    name = "scan"

    axis: int
    combine: str

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args[0].dtype != "bool" or self.combine in ("max", "min"),
            "dtype bool is unsupported; cast the operand",
        )
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return _define_scan(
            self.name, args[0], self.axis, lambda a, b, _: tir.apply(self.combine, a, b)
        )


@dataclass(frozen=True)
class Cumsum(PrefixScan):
    name = "cumsum"

    combine: str = field(default="add", repr=False)


@dataclass(frozen=True)
class DecayedSum(Op):
    """The scan `y[n] = y[n - 1] * decay[n] + term[n]` along `axis`, of the operands term, decay."""

    name = "decayed_sum"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(args[0] == args[1], f"operand types {args[0]} and {args[1]} differ")
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        term, decay = args
        return _define_scan(self.name, term, self.axis, lambda total, x, at: total * decay[at] + x)


def _define_scan(
    name: str, x: tir.Tensor, axis: int, step: Callable[[tir.Expr, tir.Expr, Index], tir.Expr]
) -> tir.Stage:
    """Define a scan of `x`. `step` takes the previous result, an element and its index."""
    stage = tir.compute(name, x.shape, lambda *i: x[i])
    step_count = sizes.maximum(x.shape[axis] - 1, 0)
    if step_count == 0:
        return stage
    previous = make_loop_axes(replace_item(x.shape, axis, step_count))
    current = replace_item(previous, axis, previous[axis] + 1)
    return stage.update(previous, current, step(stage[previous], stage[current], current))


@dataclass(frozen=True)
class Softmax(Op):
    """A softmax along `axis`. With `zero_masked_rows`, an all -inf row yields zeros, not NaN."""

    name = "softmax"

    axis: int
    zero_masked_rows: bool = False

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args[0].dtype in FLOATS,
            f"the operand has dtype {args[0].dtype}, expected a float dtype",
        )
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        axes = (self.axis,)
        row_max = _define_reduction("peak", "max", x.shape, axes, lambda i: _promote_float16(x[i]))
        exponentials = tir.compute(
            "weight", x.shape, lambda *i: tir.apply("exp", _promote_float16(x[i]) - row_max(i))
        )
        row_sum = _define_reduction("total", "add", x.shape, axes, lambda i: exponentials[i])

        def compute_element(*i: tir.Expr) -> tir.Expr:
            probability = exponentials[i] * (1.0 / row_sum(i))
            if self.zero_masked_rows:
                probability = tir.where(tir.apply("eq", row_max(i), -math.inf), 0.0, probability)
            return tir.cast(probability, x.dtype)

        return tir.compute(self.name, x.shape, compute_element)


@dataclass(frozen=True)
class LogSoftmax(Op):
    """The logarithm of a softmax along `axis`, with a small relative error near 0 too."""

    name = "log_softmax"

    axis: int

    def infer_type(self, *args: TensorType) -> TensorType:
        return Softmax(self.axis).infer_type(*args)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        reduce_row = partial(_define_reduction, shape=x.shape, axes=(self.axis,))
        row_max = reduce_row("row_max", "max", term=lambda i: _promote_float16(x[i]))

        def shift(i: Index) -> tir.Expr:
            return _promote_float16(x[i]) - row_max(i)

        # The terms that equal 1 are counted apart, since they would round the small ones away.
        count = reduce_row("count", "add", term=lambda i: tir.cast(shift(i) == 0, shift(i).dtype))
        rest = reduce_row(
            "rest", "add", term=lambda i: tir.where(shift(i) == 0, 0, tir.exp(shift(i)))
        )

        def compute_log_sum(*i: tir.Expr) -> tir.Expr:
            excess = rest(i) + (count(i) - 1)
            total = excess + 1  # The quotient undoes the rounding of this sum.
            return tir.where(total == 1, excess, tir.apply("log", total) * (excess / (total - 1)))

        log_sum = tir.compute("log_sum", replace_item(x.shape, self.axis, 1), compute_log_sum)
        return tir.compute(
            self.name,
            x.shape,
            lambda *i: tir.cast(shift(i) - log_sum[replace_item(i, self.axis, 0)], x.dtype),
        )


@dataclass(frozen=True)
class LayerNorm(Op):
    """Normalizes to mean 0 and variance 1 over `axes`. Scale and bias are separate calls.

    Unless `is_centered`, it only divides by the root mean square.
    """

    name = "layer_norm"

    axes: tuple[int, ...]
    epsilon: float
    is_centered: bool = field(default=True, metadata={"quiet": True})

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(
            args[0].dtype in FLOATS,
            f"the operand has dtype {args[0].dtype}, expected a float dtype",
        )
        return args[0]

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        (x,) = args
        element_count = sizes.compute_product(x.shape[axis] for axis in self.axes)
        row_sum = _define_reduction(
            "total", "add", x.shape, self.axes, lambda i: _promote_float16(x[i])
        )

        def compute_deviation(i: Index) -> tir.Expr:
            value = _promote_float16(x[i])
            return value - row_sum(i) / element_count if self.is_centered else value

        # Use two passes: E[x^2] - E[x]^2 cancels catastrophically if the mean is much larger than
        # the standard deviation.
        square_sum = _define_reduction(
            "squares",
            "add",
            x.shape,
            self.axes,
            lambda i: compute_deviation(i) * compute_deviation(i),
        )

        def compute_element(*i: tir.Expr) -> tir.Expr:
            scale = 1.0 / tir.apply("sqrt", square_sum(i) / element_count + self.epsilon)
            return tir.cast(compute_deviation(i) * scale, x.dtype)

        return tir.compute(self.name, x.shape, compute_element)


def reduce(combine: str, x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    """Reduce `x` over `axes` by `combine`: "add", "mul", "max" or "min".

    `axes=None` reduces every axis, and an empty `axes` returns `x`.
    """
    op = Reduce(combine, normalize_axes(axes, x.ndim))
    op.check_condition(
        combine in ("add", "mul", "max", "min"),
        f'combine={combine!r}: expected "add", "mul", "max" or "min"',
    )
    if not op.axes:
        return x
    output_shape = [extent for axis, extent in enumerate(x.shape) if axis not in op.axes]
    return op(x) if keepdims else reshape(op(x), output_shape)


def reduce_sum(x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    return reduce("add", x, axes, keepdims)


def reduce_prod(x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    return reduce("mul", x, axes, keepdims)


def reduce_max(x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    return reduce("max", x, axes, keepdims)


def reduce_min(x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    return reduce("min", x, axes, keepdims)


def mean(x: Expr, axes: Axes = None, keepdims: bool = False) -> Expr:
    reduction_axes = normalize_axes(axes, x.ndim)
    promoted = elementwise.promote_float16(x)
    count = sizes.compute_product(x.shape[axis] for axis in reduction_axes)
    return elementwise.cast(
        elementwise.divide(reduce_sum(promoted, reduction_axes, keepdims), count), x.dtype
    )


def scan(combine: str, x: Expr, axis: int) -> Expr:
    """Return the inclusive prefix scan of `x` along `axis`. `combine` is as for `reduce`."""
    op = (Cumsum if combine == "add" else PrefixScan)(normalize_axis(axis, x.ndim), combine)
    op.check_condition(
        combine in ("add", "mul", "max", "min"),
        f'combine={combine!r}: expected "add", "mul", "max" or "min"',
    )
    return elementwise.cast(op(elementwise.promote_float16(x)), x.dtype)


def cumsum(x: Expr, axis: int) -> Expr:
    """Return the inclusive cumulative sum of `x` along `axis`."""
    return scan("add", x, axis)


def softmax(x: Expr, axis: int = -1, zero_masked_rows: bool = False) -> Expr:
    return Softmax(normalize_axis(axis, x.ndim), zero_masked_rows)(x)


def log_softmax(x: Expr, axis: int = -1) -> Expr:
    return LogSoftmax(normalize_axis(axis, x.ndim))(x)


def layer_norm(
    x: Expr,
    scale: Expr | None = None,
    bias: Expr | None = None,
    axes: Axes = -1,
    epsilon: float = 1e-5,
) -> Expr:
    """Normalize `x` over `axes`, then apply `scale` and `bias`.

    Any `axes` are allowed, so this also implements instance norm and group norm.
    """
    y: Expr = LayerNorm(normalize_axes(axes, x.ndim), float(epsilon))(x)
    y = y if scale is None else elementwise.multiply(y, scale)
    return y if bias is None else elementwise.add(y, bias)
