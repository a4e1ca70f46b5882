"""Workloads: what a kernel computes, as frozen records that have an unscheduled definition.

A kernel's arguments are its workload's `inputs` and then its `outputs`, in order. Images are
channels-last: [batch, *spatial, channels].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

import tir
from schedules.workloads.block_data import make_data_blocks
from schedules.workloads.block_format import BlockFormat
from schedules.workloads.offloaded import ConvStep, Step, define_stages, pair_operands
from schedules.workloads.views import Epilogue, View
from tir import Expr, Placeholder, Size, Stage, Tensor, sizes
from tir.analysis.fingerprint import compute_fingerprint
from tir.ir.stage import find_reduction, get_reduction_identity, sort_topologically

NO_EPILOGUE = Epilogue()
type Band = tuple[Size | None, Size | None]
NO_BAND: Band = (None, None)


def mask_outside_band(score: Expr, band: Band, query: Expr, key: Expr) -> Expr:
    """Return `score`, or -inf unless the index `key` is within `band` of the index `query`."""
    lower, upper = band
    score = score if lower is None else tir.where(key >= query + lower, score, -math.inf)
    return score if upper is None else tir.where(key <= query + upper, score, -math.inf)


class Definition(NamedTuple):
    inputs: tuple[Placeholder, ...]
    outputs: tuple[Stage, ...]


def _make_output_stage(
    name: str,
    out: View,
    axis_names: Sequence[str],
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    compute_element: Callable[[tuple[Expr, ...]], Expr],
) -> Stage:
    stage = tir.define_stage(
        name, out.shape, axis_names, lambda at: epilogue(compute_element(at), operands, at)
    )
    return stage.strided(out.strides)


def multiply_operands(a: Expr, b: Expr, accumulator_dtype: str | None) -> Expr:
    """Return `a * b`, with both operands widened to `accumulator_dtype` if it is not None.

    The epilogue receives that type: int32 for 8-bit integers, and float32 for 16-bit floats.
    Setting it for float16 operands also allows a panel of terms to be accumulated in float16.
    """
    return (
        a * b
        if accumulator_dtype is None
        else tir.cast(a, accumulator_dtype) * tir.cast(b, accumulator_dtype)
    )


def get_image_axis_names(rank: int) -> tuple[str, ...]:
    spatial = "dhw"[5 - rank :] if rank <= 5 else [f"x{index}" for index in range(rank - 2)]
    return ("n", *spatial, "k")


class _WorkloadBase(ABC):
    @abstractmethod
    def count_flops(self) -> Size:
        """Return the number of arithmetic operations, as a function of the run-time sizes."""

    @cached_property
    def flops(self) -> int:
        """`count_flops` at the typical sizes."""
        return sizes.get_typical(self.count_flops())

    @cached_property
    def max_flops(self) -> int:
        return sizes.get_max(self.count_flops())


class _Windowed(_WorkloadBase):
    """The base of convolution and pooling: a window that slides over the spatial axes."""

    data: View
    out: View
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    window: tuple[int, ...]

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

    @property
    def taps(self) -> tuple[Expr, ...]:
        return tuple(tir.axis(f"r{index}", size) for index, size in enumerate(self.window))

    def compute_input_index[Index: (Expr, np.ndarray)](
        self, axis: int, position: Index, offset: Index | int
    ) -> Index:
        """Return the input index at `offset` in the window of the output index `position`.

        `axis` counts spatial axes only. An index outside the input refers to padding. Cost models
        pass an array as `position`, in which case the padding at the typical sizes is used.
        """
        before = self.pads[axis][0]
        index: Index = position * self.strides[axis] + offset
        if isinstance(index, Expr):
            return index - before
        typical_index: Index = index - sizes.get_typical(before)
        return typical_index

    def compute_input_indices(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        """Return the batch and spatial indices that the taps read for the output at `at`."""
        axes = enumerate(zip(at[1:-1], self.taps, self.dilations, strict=True))
        return (
            at[0],
            *(
                self.compute_input_index(axis, x, tap * dilation)
                for axis, (x, tap, dilation) in axes
            ),
        )

    @property
    def has_padding(self) -> bool:
        return any(map(any, self.pads))


@dataclass(frozen=True)
class Conv(_Windowed):
    """A convolution. `weight` is [*window, channels / groups, filters].

    `pads` has a (before, after) pair per spatial axis, and `pad_value` is the padding's value.
    `density` is the expected fraction of `data` that differs from `pad_value`, and affects only
    speed. `accumulator_dtype` is as for `multiply_operands`. `winograd_rejection` is the reason, if
    any, that Winograd's rounding error is not acceptable. `sum_bits` bounds every integer sum of
    products, as the width of a signed integer that holds it.
    """

    data: View
    weight: View
    out: View
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    groups: int = 1
    epilogue: Epilogue = NO_EPILOGUE
    density: float = 1.0
    accumulator_dtype: str | None = None
    pad_value: int = 0
    winograd_rejection: str | None = None
    sum_bits: int = 32

    @property
    def window(self) -> tuple[int, ...]:  # type: ignore[override]
        return sizes.to_static_shape(self.weight.shape[:-2], "a convolution's window")

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.data, self.weight, *self.epilogue.operands)

    def count_flops(self) -> Size:
        return 2 * self.out.size * sizes.compute_product(self.weight.shape[:-1])

    def make_parameters(self, prefix: str = "") -> tuple[Placeholder, ...]:
        return (
            self.weight.make_placeholder(f"{prefix}weight"),
            *self.epilogue.make_placeholders(prefix),
        )

    def make_stage(self, name: str, data: Tensor, parameters: Sequence[Tensor]) -> Stage:
        weight, *operands = parameters
        channels, filters = sizes.to_static_shape(self.weight.shape[-2:], "a channel count")
        c = tir.axis("c", channels)

        def compute_element(at: tuple[Expr, ...]) -> Expr:
            first_channel = at[-1] // max(filters // self.groups, 1) * channels
            pixel = data.padded(self.pad_value)[*self.compute_input_indices(at), first_channel + c]
            return tir.sum(
                multiply_operands(pixel, weight[*self.taps, c, at[-1]], self.accumulator_dtype),
                *self.taps,
                c,
            )

        return _make_output_stage(
            name,
            self.out,
            get_image_axis_names(len(data.shape)),
            self.epilogue,
            operands,
            compute_element,
        )

    def make_definition(self) -> Definition:
        return FusedLayers((self,)).make_definition()


@dataclass(frozen=True)
class Pool(_Windowed):
    """A pooling whose `kind` is "max" or "add". It ignores padding, and averages in `epilogue`."""

    data: View
    out: View
    kind: str
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.data, *self.epilogue.operands)

    def count_flops(self) -> Size:
        return self.out.size * math.prod(self.window)

    def make_parameters(self, prefix: str = "") -> tuple[Placeholder, ...]:
        return self.epilogue.make_placeholders(prefix)

    def make_stage(self, name: str, data: Tensor, parameters: Sequence[Tensor]) -> Stage:
        padded = data.padded(get_reduction_identity(self.kind, data.dtype).value)

        def compute_element(at: tuple[Expr, ...]) -> Expr:
            return tir.reduce(
                self.kind, padded[*self.compute_input_indices(at), at[-1]], *self.taps
            )

        axes = get_image_axis_names(len(data.shape))
        return _make_output_stage(name, self.out, axes, self.epilogue, parameters, compute_element)

    def make_definition(self) -> Definition:
        return FusedLayers((self,)).make_definition()


@dataclass(frozen=True)
class FusedLayers(_WorkloadBase):
    """A sequence of `layers`, each of which consumes the output of the previous layer.

    Only the first layer's `data` and the last layer's `out` are stored in memory.
    """

    layers: tuple[Conv | Pool, ...]

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.layers[0].data, *(view for layer in self.layers for view in layer.inputs[1:]))

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.layers[-1].outputs

    def count_flops(self) -> Size:
        return sum(layer.count_flops() for layer in self.layers)

    def make_definition(self) -> Definition:
        inputs = [self.layers[0].data.make_placeholder("data")]
        stages: list[Stage] = []
        for index, layer in enumerate(self.layers):
            name = "out" if index == len(self.layers) - 1 else f"link{index}"
            parameters = layer.make_parameters("" if name == "out" else f"{name}_")
            stages.append(layer.make_stage(name, stages[-1] if stages else inputs[0], parameters))
            inputs += parameters
        return Definition(tuple(inputs), (stages[-1],))


@dataclass(frozen=True)
class Matmul(_WorkloadBase):
    """A product of [*batch, M, K] and [*batch, K, N], with batch axes broadcast by strides.

    `density` is the expected fraction of `a` that differs from `pad_value`. `accumulator_dtype` is
    as for `multiply_operands`. `is_single_sample` is true if all rows are known to come from one
    sample of a batch.
    """

    a: View
    b: View
    out: View
    epilogue: Epilogue = NO_EPILOGUE
    density: float = 1.0
    accumulator_dtype: str | None = None
    pad_value: int = 0
    is_single_sample: bool = False

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, self.b, *self.epilogue.operands)

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

    def count_flops(self) -> Size:
        return 2 * self.out.size * self.a.shape[-1]

    def make_definition(self) -> Definition:
        a, b, operands = (
            self.a.make_placeholder("a"),
            self.b.make_placeholder("b"),
            self.epilogue.make_placeholders(),
        )
        c = tir.axis("c", a.shape[-1])

        def compute_element(at: tuple[Expr, ...]) -> Expr:
            return tir.sum(
                multiply_operands(a[*at[:-1], c], b[*at[:-2], c, at[-1]], self.accumulator_dtype), c
            )

        axes = (*_get_batch_axis_names(self.out), "m", "k")
        out = _make_output_stage("out", self.out, axes, self.epilogue, operands, compute_element)
        return Definition((a, b, *operands), (out,))


@dataclass(frozen=True)
class BlockMatmul(_WorkloadBase):
    """A product of the float32 `a`, [*batch, M, K], and a [K, N] matrix in `block_format`.

    `weights` holds the matrix's words, scales and optional zero points. If `quantizes_data`, each
    block of each row of `a` is first rounded to int8, with a scale of its own.
    """

    a: View
    weights: tuple[View, ...]
    out: View
    block_format: BlockFormat
    quantizes_data: bool
    epilogue: Epilogue = NO_EPILOGUE

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.a, *self.weights, *self.epilogue.operands)

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

    def count_flops(self) -> Size:
        return 2 * self.out.size * self.block_format.depth

    def make_placeholders(self) -> tuple[Placeholder, ...]:
        names = ("a", "words", "scales", "zero_points")
        views = zip((self.a, *self.weights), names, strict=False)
        return (
            *(x.make_placeholder(name) for x, name in views),
            *self.epilogue.make_placeholders(),
        )

    def make_definition(self) -> Definition:
        inputs = self.make_placeholders()
        return Definition(inputs, (self.make_stage(inputs),))

    def make_stage(self, inputs: Sequence[Tensor]) -> Stage:
        block_format, operand_index = self.block_format, 1 + len(self.weights)
        data = make_data_blocks(inputs[0], block_format, self.a.shape[-2])
        block = tir.axis("block", block_format.block_count)
        e = tir.axis("e", block_format.padded_block_size)

        def compute_element(at: tuple[Expr, ...]) -> Expr:
            row_block = (*at[:-1], block)
            value = data.value_stages[-1][*row_block, e]
            if self.quantizes_data:
                value = tir.apply("round", data.get_scaled_value(row_block, e))
                value *= data.get_scale(row_block)
            weight = block_format.read_element(inputs[1:operand_index], block, e, at[-1])
            return tir.sum(value * weight, block, e)

        axes, operands = (*_get_batch_axis_names(self.out), "m", "k"), inputs[operand_index:]
        return _make_output_stage("out", self.out, axes, self.epilogue, operands, compute_element)


def _get_batch_axis_names(out: View) -> tuple[str, ...]:
    return tuple(f"b{index}" for index in range(len(out.shape) - 2))


@dataclass(frozen=True)
class Attention(_WorkloadBase):
    """softmax(scores(q kT)) v, for q [*batch, S, D], k [*batch, T, D] and v [*batch, T, E].

    `scores` scales and masks: its operands are [*batch, S, T]. With `nan_to_zero`, a row whose
    softmax is NaN (every key masked by -inf) gives an output of 0. With a `band` of (lower, upper),
    query i attends only to the keys from i + lower to i + upper. A bound of None is no limit.
    """

    q: View
    k: View
    v: View
    out: View
    scores: Epilogue = NO_EPILOGUE
    nan_to_zero: bool = False
    masked_to_zero: bool = False  # only an all -inf row gives 0, and other NaNs propagate
    band: Band = NO_BAND

    @property
    def inputs(self) -> tuple[View, ...]:
        return (self.q, self.k, self.v, *self.scores.operands)

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

    def count_flops(self) -> Size:
        return 2 * (self.q.size + self.out.size) * self.k.shape[-2]

    def make_placeholders(self) -> tuple[Placeholder, ...]:
        views = {"q": self.q, "k": self.k, "v": self.v}
        return (
            *(view.make_placeholder(name) for name, view in views.items()),
            *self.scores.make_placeholders(),
        )

    def make_definition(self) -> Definition:
        inputs = self.make_placeholders()
        return Definition(inputs, (self.make_stage(inputs, self.k.shape[-2]),))

    def make_stage(self, inputs: Sequence[Tensor], softmax_length: Size) -> Stage:
        """Return the output stage for `inputs`, whose keys may have extra rows that score -inf.

        The first `softmax_length` scores of a row are exponentiated, which includes all real keys.
        """
        q, k, v, *operands = inputs
        names = (*_get_batch_axis_names(self.out), "m", "k")
        row_shape, key_count = q.shape[:-1], self.k.shape[-2]
        c, t = tir.axis("c", q.shape[-1]), tir.axis("c", key_count)
        max_axis, sum_axis = tir.axis("c", k.shape[-2]), tir.axis("c", softmax_length)

        def compute_score(at: tuple[Expr, ...]) -> Expr:
            score = self.scores(tir.sum(q[*at[:-1], c] * k[*at[:-2], at[-1], c], c), operands, at)
            score = mask_outside_band(score, self.band, *at[-2:])
            if k.shape[-2] == key_count:
                return score
            return tir.where(at[-1] < key_count, score, -math.inf)

        scores = tir.define_stage("scores", (*row_shape, k.shape[-2]), names, compute_score)
        row_max = tir.define_stage(
            "peak",
            row_shape,
            names[:-1],
            lambda at: tir.reduce("max", scores[*at, max_axis], max_axis),
        )
        exponentials = tir.define_stage(
            "powers",
            (*row_shape, softmax_length),
            names,
            lambda at: tir.exp(scores[at] - row_max[at[:-1]]),
        )
        row_sum = tir.define_stage(
            "total",
            row_shape,
            names[:-1],
            lambda at: tir.sum(exponentials[*at, sum_axis], sum_axis),
        )

        def compute_output(at: tuple[Expr, ...]) -> Expr:
            denominator = row_sum[at[:-1]]
            mean = tir.sum(exponentials[*at[:-1], t] * v[*at[:-2], t, at[-1]], t) * (
                1 / denominator
            )
            if self.masked_to_zero:
                mean = tir.where(tir.equal(row_max[at[:-1]], -math.inf), 0, mean)
            return (
                tir.where(tir.equal(denominator, denominator), mean, 0)
                if self.nan_to_zero
                else mean
            )

        out = tir.define_stage("out", self.out.shape, names, compute_output)
        return out.strided(self.out.strides)


@dataclass(frozen=True)
class Stages(_WorkloadBase):
    """Any other kernel, defined by its stages. Equality is structural.

    If the stages are slow to interpret, `evaluate(shape, *inputs)` gives the only result in numpy.
    """

    placeholders: tuple[Placeholder, ...] = field(compare=False)
    results: tuple[Stage, ...] = field(compare=False)
    evaluate: Callable[..., np.ndarray] | None = field(default=None, compare=False, repr=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", compute_fingerprint((self.placeholders, self.results)))

    @property
    def inputs(self) -> tuple[View, ...]:
        return tuple(
            View(t.shape, t.strides, t.dtype, t.constant, t.finite) for t in self.placeholders
        )

    @property
    def outputs(self) -> tuple[View, ...]:
        return tuple(View(t.shape, t.strides, t.dtype) for t in self.results)

    def count_flops(self) -> Size:
        """Return the iteration count: a rough estimate, since these kernels are memory-bound."""
        stages = [t for t in sort_topologically(self.results) if isinstance(t, Stage)]
        reductions = [(stage.size, find_reduction(stage.body)) for stage in stages]
        return sum(
            n if r is None else n * sizes.compute_product(a.extent for a in r.args[1:])
            for n, r in reductions
        )

    def make_definition(self) -> Definition:
        return Definition(self.placeholders, self.results)


@dataclass(frozen=True)
class Offloaded(_WorkloadBase):
    """The low byte of an int32 accumulator after `steps`, whose operands are `inputs`."""

    steps: tuple[Step, ...]
    inputs: tuple[View, ...]
    out: View

    @property
    def outputs(self) -> tuple[View, ...]:
        return (self.out,)

    @cached_property
    def convolutions(self) -> list[tuple[ConvStep, tuple[int, ...]]]:
        """Each convolution, with the shape of its weight."""
        pairs = pair_operands(self.steps, self.inputs)
        return [(step, views[1].max_shape) for step, views in pairs if isinstance(step, ConvStep)]

    def count_flops(self) -> int:
        pixel_count = self.out.typical_size // self.out.max_shape[1] // self.out.max_shape[-1]
        return 2 * pixel_count * sum(math.prod(shape) for _, shape in self.convolutions)

    def make_placeholders(self) -> tuple[Placeholder, ...]:
        return tuple(view.make_placeholder(f"in{n}") for n, view in enumerate(self.inputs))

    def make_definition(self) -> Definition:
        inputs = self.make_placeholders()
        return Definition(inputs, (define_stages(self.steps, inputs, self.out.max_shape)[1],))


Workload = Offloaded | Conv | Pool | FusedLayers | Matmul | BlockMatmul | Attention | Stages
