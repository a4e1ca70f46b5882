"""The steps of an `Offloaded` workload: convolutions and vector operations on one accumulator.

Images are blocked: [batch, channel block, row, column, lane].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tir
from tir import Expr, Stage, Tensor, sizes

_AXIS_NAMES = ("n", "k", "h", "w", "lane")


@dataclass(frozen=True)
class ConvStep:
    """Add a convolution to the accumulator. Its operands are the data and the weight.

    The weight is [filter block, channel block, row, column, filter lane, channel lane]. If
    `is_blockwise`, it has one channel block, and each filter block reads the data block of its own
    index: a diagonal 1x1 weight then adds a scaled residual. `pads` are those before each axis.
    """

    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0)
    is_blockwise: bool = False

    def get_input_strides(self, window: Sequence[int]) -> tuple[int, int]:
        """Return the strides in the padded copy of the data, which omits rows that no tap reads."""
        return self.strides[0] if window[0] > 1 else 1, self.strides[1]

    def compute_input_extents(self, window: Sequence[int], extents: Sequence[int]) -> list[int]:
        """Return the rows and columns of the padded copy that an output of `extents` reads."""
        axes = zip(extents, self.get_input_strides(window), window, self.dilations, strict=True)
        return [(n - 1) * stride + (taps - 1) * dilation + 1 for n, stride, taps, dilation in axes]


@dataclass(frozen=True)
class VectorStep:
    """Apply `function` to the accumulator and `immediate`, or else an operand [block, lane]."""

    function: str
    immediate: int | None = None


Step = ConvStep | VectorStep


class StepStages(NamedTuple):
    """The `result` of `step`, and the tensors besides the accumulator that it reads."""

    step: Step
    result: Stage
    operands: tuple[Tensor, ...]


def pair_operands[T](
    steps: Sequence[Step], operands: Sequence[T]
) -> Iterator[tuple[Step, list[T]]]:
    """Yield each of `steps` with its part of `operands`."""
    remaining = iter(operands)
    for step in steps:
        count = 2 if isinstance(step, ConvStep) else int(step.immediate is None)
        yield step, [next(remaining) for _ in range(count)]


def define_stages(
    steps: Sequence[Step], operands: Sequence[Tensor], shape: Sequence[int]
) -> tuple[list[StepStages], Stage]:
    """Return the stages of `steps`, the first of which is a convolution, and the int8 output."""
    stages: list[StepStages] = []
    for index, (step, tensors) in enumerate(pair_operands(steps, operands)):
        previous = stages[-1].result if stages else None
        if isinstance(step, ConvStep):
            stages.append(_define_conv(index, step, previous, tensors, shape))
        else:
            assert previous is not None
            stages.append(_define_vector_step(index, step, previous, tensors))
    last = stages[-1].result
    return stages, tir.define_stage(
        "out", shape, _AXIS_NAMES, lambda at: tir.cast(last[at], "int8")
    )


def _define_conv(
    index: int,
    step: ConvStep,
    previous: Stage | None,
    operands: Sequence[Tensor],
    shape: Sequence[int],
) -> StepStages:
    data, weight = operands
    _, channel_blocks, *window, _, lanes = sizes.to_static_shape(weight.shape, "a weight's shape")
    row_stride, column_stride = step.get_input_strides(window)
    row_step, (top, left) = step.strides[0] // row_stride, step.pads
    padded = tir.compute(
        f"padded{index}",
        (*data.shape[:2], *step.compute_input_extents(window, shape[2:4]), lanes),
        lambda n, c, h, w, lane: data.padded(0)[n, c, h * row_step - top, w - left, lane],
    )
    axes = map(tir.axis, ("c", "r", "s", "part"), (channel_blocks, *window, lanes), strict=True)
    c, r, s, part = axes

    def compute_element(at: tuple[Expr, ...]) -> Expr:
        n, k, h, w, lane = at
        row, column = (
            h * row_stride + r * step.dilations[0],
            w * column_stride + s * step.dilations[1],
        )
        pixel = padded[n, k if step.is_blockwise else c, row, column, part]
        product = tir.cast(pixel, "int32") * tir.cast(weight[k, c, r, s, lane, part], "int32")
        total = tir.sum(product, c, r, s, part)
        return total if previous is None else previous[at] + total

    result = tir.define_stage(f"sum{index}", shape, _AXIS_NAMES, compute_element)
    return StepStages(step, result, (padded, weight))


def _define_vector_step(
    index: int, step: VectorStep, previous: Stage, operands: Sequence[Tensor]
) -> StepStages:
    def compute_element(at: tuple[Expr, ...]) -> Expr:
        operand = operands[0][at[1], at[-1]] if step.immediate is None else step.immediate
        return tir.apply(step.function, previous[at], operand)

    name = f"{step.function}{index}"
    result = tir.define_stage(name, previous.shape, _AXIS_NAMES, compute_element)
    return StepStages(step, result, tuple(operands))
