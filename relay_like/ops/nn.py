"""The anchor operators: convolution, pooling and matrix multiplication."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import schedules
import tir
from relay_like.ir.expr import Expr, Op, TensorType, format_shape, to_shape
from relay_like.ops import elementwise
from relay_like.ops.axes import broadcast_index, broadcast_shape
from relay_like.ops.reductions import softmax
from relay_like.ops.views import Transpose, reshape, transpose
from schedules import Epilogue, View
from schedules.workloads.definitions import multiply_operands
from tir import Size, sizes
from tir.ir.layout import apply_permutation, invert_permutation

Pads = tuple[tuple[int, int], ...]
_MIXED_SIGN_DTYPES = ("uint8", "int8", "int32")
_OMIT_DEFAULT = {"quiet": True}  # Printed only if it is not the default.


@dataclass(frozen=True)
class Windowed(Op):
    """Slides a window over [N, C, *spatial] data, or [N, *spatial, C] if `channels_last`."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads
    channels_last: bool

    def infer_windowed_type(
        self, data: TensorType, window: tuple[int, ...], channels: int | None = None
    ) -> TensorType:
        rank = len(data.shape) - 2
        self.check_condition(
            rank >= 1, f"data of shape {data.shape} needs batch, channel and spatial axes"
        )
        self.check_condition(
            rank == len(window) == len(self.strides) == len(self.dilations) == len(self.pads),
            f"data of shape {data.shape} requires window, strides, dilations and pads "
            f"of length {rank}",
        )
        self.check_condition(
            min(window + self.strides + self.dilations) >= 1 and min(map(min, self.pads)) >= 0,
            f"window={window}, strides={self.strides} and dilations={self.dilations} must be "
            f"positive, and pads={self.pads} non-negative",
        )
        spatial = data.shape[1:-1] if self.channels_last else data.shape[2:]
        extents = tuple(
            (size + sum(pair) - (tap_count - 1) * dilation - 1) // stride + 1
            for size, pair, tap_count, dilation, stride in zip(
                spatial, self.pads, window, self.dilations, self.strides, strict=True
            )
        )
        self.check_condition(
            min(map(sizes.get_min, extents)) >= 0,
            f"window={window} is larger than the padded data of spatial shape "
            + format_shape(spatial)
            + (
                ""
                if sizes.is_static(spatial)
                else " at the minimum size; increase the range's minimum"
            ),
        )
        channels = self.get_channel_count(data) if channels is None else channels
        inner = (*extents, channels) if self.channels_last else (channels, *extents)
        return TensorType((data.shape[0], *inner), data.dtype)

    def get_channel_count(self, data: TensorType) -> int:
        channel_count = data.shape[-1 if self.channels_last else 1]
        return sizes.to_static(channel_count, f"{self.name}: the channel count")

    def make_workload(
        self, inputs: Sequence[View], out: View, epilogue: Epilogue, density: float
    ) -> schedules.Conv | schedules.Pool:
        """Return the workload of this operator on the channels-last views `inputs` and `out`."""
        raise NotImplementedError

    def get_operand_permutations(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the permutations to channels-last of the data (or result) and of the weights."""
        spatial = range(2, rank)
        if self.channels_last:
            return tuple(range(rank)), tuple(range(rank))
        return (0, *spatial, 1), (*spatial, 1, 0)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        perms = self.get_operand_permutations(len(result.shape))
        data, *weights = inputs = list(map(_make_transpose_stage, args, perms, strict=False))
        views = [View.from_shape(tensor.shape, tensor.dtype) for tensor in inputs]
        out = View.from_shape(apply_permutation(result.shape, perms[0]), result.dtype)
        stage = self.make_workload(views, out, Epilogue(), 1.0).make_stage(self.name, data, weights)
        return _make_transpose_stage(stage, invert_permutation(perms[0]))


def _make_transpose_stage(x: tir.Tensor, perm: tuple[int, ...]) -> tir.Stage:
    return Transpose(perm).lower(TensorType(apply_permutation(x.shape, perm), x.dtype), x)


@dataclass(frozen=True)
class Conv(Windowed):
    """A convolution with weights [K, C/groups, *window].

    If `channels_last`, the weights are [*window, C/groups, K]. Products are summed in
    `accumulator_dtype`, if it is set. The data is padded with `pad_value`.
    """

    name = "conv"

    groups: int
    accumulator_dtype: str | None = field(default=None, metadata=_OMIT_DEFAULT)
    pad_value: int = field(default=0, metadata=_OMIT_DEFAULT)

    def infer_type(self, *args: TensorType) -> TensorType:
        data, weight = args
        dtype = _infer_accumulator_dtype(self, data, weight)
        weight_shape = sizes.to_static_shape(weight.shape, "conv: each extent of the weights")
        if self.channels_last:
            *window, channels_per_group, filter_count = weight_shape
        else:
            filter_count, channels_per_group, *window = weight_shape
        self.check_condition(
            self.groups >= 1
            and channels_per_group * self.groups == self.get_channel_count(data)
            and filter_count % self.groups == 0,
            f"weights of shape {weight.shape} with groups={self.groups} are incompatible with "
            f"data of shape {data.shape}",
        )
        return replace(self.infer_windowed_type(data, tuple(window), filter_count), dtype=dtype)

    def make_workload(
        self, inputs: Sequence[View], out: View, epilogue: Epilogue, density: float
    ) -> schedules.Conv:
        geometry = self.strides, self.dilations, self.pads, self.groups
        data, weight = inputs
        return schedules.Conv(
            data, weight, out, *geometry, epilogue, density, self.accumulator_dtype, self.pad_value
        )


@dataclass(frozen=True)
class Pool(Windowed):
    """A max or sum over each window. Padding does not contribute to the result."""

    name = "pool"

    combine: str
    window: tuple[int, ...]

    def infer_type(self, *args: TensorType) -> TensorType:
        self.check_condition(args[0].dtype != "bool", "dtype bool is unsupported; cast the operand")
        return self.infer_windowed_type(args[0], self.window)

    def make_workload(
        self, inputs: Sequence[View], out: View, epilogue: Epilogue, density: float
    ) -> schedules.Pool:
        geometry = self.strides, self.dilations, self.pads
        return schedules.Pool(inputs[0], out, self.combine, self.window, *geometry, epilogue)


@dataclass(frozen=True)
class Matmul(Op):
    """Multiplies [*batch, M, K] by [*batch, K, N]. The batch axes broadcast.

    Products are summed in `accumulator_dtype`, if it is set. `pad_value` is the zero point of the
    first operand.
    """

    name = "matmul"

    accumulator_dtype: str | None = field(default=None, metadata=_OMIT_DEFAULT)
    pad_value: int = field(default=0, metadata=_OMIT_DEFAULT)

    def infer_type(self, *args: TensorType) -> TensorType:
        a, b = args
        dtype = _infer_accumulator_dtype(self, a, b)
        self.check_equal_extents(
            (a.shape[-1],),
            (b.shape[-2],),
            f"the inner dimensions of shapes {a.shape} and {b.shape} differ",
        )
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        a, b = args
        k = tir.axis("k", a.shape[-1])

        def compute_element(*i: tir.Expr) -> tir.Expr:
            row = a[*broadcast_index(i[:-1], a.shape[:-1]), k]
            column = b[*broadcast_index(i[:-2], b.shape[:-2]), k, i[-1]]
            return tir.sum(multiply_operands(row, column, self.accumulator_dtype), k)

        return tir.compute(self.name, result.shape, compute_element)


def _infer_accumulator_dtype(op: Conv | Matmul, a: TensorType, b: TensorType) -> str:
    is_compatible = (
        a.dtype == b.dtype != "bool"
        or (a.dtype, b.dtype, op.accumulator_dtype) == _MIXED_SIGN_DTYPES
    )
    op.check_condition(
        is_compatible,
        f"operand dtypes are {a.dtype} and {b.dtype}; cast both operands to the same numeric dtype",
    )
    op.check_condition(
        min(len(a.shape), len(b.shape)) >= 2, f"operands {a} and {b} must have rank 2 or more"
    )
    return op.accumulator_dtype or a.dtype


def _to_static_tuple(values: Sequence[Size], name: str) -> tuple[int, ...]:
    return sizes.to_static_shape(to_shape(values), f"each element of `{name}`")


def _normalize_geometry(
    x: Expr,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[Sequence[Size]] | None,
) -> tuple[tuple[int, ...], tuple[int, ...], Pads]:
    ones = (1,) * (x.ndim - 2)
    pairs = [(0, 0)] * len(ones) if pads is None else pads
    return (
        ones if strides is None else _to_static_tuple(strides, "strides"),
        ones if dilations is None else _to_static_tuple(dilations, "dilations"),
        tuple(
            (before, after) for before, after in (_to_static_tuple(pair, "pads") for pair in pairs)
        ),
    )


def conv(
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Sequence[Size]] | None = None,
    groups: int = 1,
) -> Expr:
    """Convolve `x` [N, C, *spatial] with `weight` [K, C/groups, *window], and add `bias`.

    `pads` holds (before, after) for each spatial axis.
    """
    y = Conv(*_normalize_geometry(x, strides, dilations, pads), False, int(groups))(x, weight)
    return (
        y if bias is None else elementwise.add(y, reshape(bias, (bias.size,) + (1,) * (x.ndim - 2)))
    )


def pool(
    combine: str,
    x: Expr,
    window: Sequence[Size],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Sequence[Size]] | None = None,
) -> Expr:
    """Reduce each `window` of `x` [N, C, *spatial] by `combine`: "max" or "add".

    Output extents round down.
    """
    op = Pool(
        *_normalize_geometry(x, strides, dilations, pads),
        False,
        combine,
        _to_static_tuple(window, "window"),
    )
    op.check_condition(combine in ("max", "add"), f'combine={combine!r}: expected "max" or "add"')
    return op(x)


def matmul(a: Expr, b: Expr) -> Expr:
    """Multiply `a` by `b` like `numpy.matmul`, including 1-D operands."""
    if a.ndim == 1 and b.ndim >= 1:
        y = matmul(reshape(a, (1, a.size)), b)
        return reshape(y, y.shape[:-2] + y.shape[-1:] if b.ndim > 1 else ())
    if b.ndim == 1:
        return reshape(matmul(a, reshape(b, (b.size, 1))), a.shape[:-1])
    return Matmul()(a, b)


def attention(
    q: Expr,
    k: Expr,
    v: Expr,
    mask: Expr | None = None,
    scale: float | None = None,
    zero_masked_rows: bool = False,
) -> Expr:
    """Compute softmax(q k^T * scale + mask) v on [*batch, length, features], as one fused kernel.

    A bool `mask` is true for the keys that a query attends to.
    """
    dtype = q.dtype
    q, k, v = map(elementwise.promote_float16, (q, k, v))
    scores = matmul(q, transpose(k, (*range(k.ndim - 2), -1, -2)))
    if scale is None:
        scale = sizes.to_static(q.shape[-1], "attention: the feature count") ** -0.5
    scores = elementwise.multiply(scores, scale)
    if mask is not None and mask.dtype == "bool":
        scores = elementwise.where(mask, scores, float("-inf"))
    elif mask is not None:
        scores = elementwise.add(scores, elementwise.promote_float16(mask))
    return elementwise.cast(matmul(softmax(scores, -1, zero_masked_rows), v), dtype)
