"""A tuning task: one kernel, its configurations and the data that it is measured on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from loopwright_runtime import TensorSpec
from loopwright_runtime.arrays import Array
from loopwright_runtime.measurement.trial import (
    UNWRITTEN_BYTE,
    Blobs,
    ExpectedOutput,
    compute_digest,
)
from relay_like.tuning import compute_absolute_tolerance, get_relative_tolerance
from schedules import View
from schedules.tuning_log.records import format_configuration
from tir import Schedule
from tir.ir import dtypes
from tir.ir.sizes import Symbol

_TRANSFER_DTYPES: Mapping[str, str] = {dtypes.BOOL: "uint8", dtypes.BFLOAT16: "uint16"}


@dataclass(frozen=True, eq=False)
class Configuration:
    """One choice of `algorithm` and `knobs`.

    `make_schedule` creates its schedule, and can be sent to another process only if `is_picklable`.
    """

    algorithm: str
    knobs: Mapping[str, Any]
    make_schedule: Callable[[], Schedule] = field(repr=False)
    cycles: float | None = None  # the analytic model's estimate
    is_default: bool = False
    is_picklable: bool = True
    parent: int | None = None  # for a variant, the index of the configuration that it refines

    @cached_property
    def text(self) -> str:
        return format_configuration(self.algorithm, self.knobs)


@dataclass(frozen=True)
class Argument:
    """The memory that a view spans, and the byte `offset` of its first element."""

    spec: TensorSpec
    offset: int


@dataclass(frozen=True, eq=False)
class ReferenceData:
    """A kernel's inputs, and the outputs that its unscheduled definition computes from them.

    A symbol of a dynamic kernel has its value in `bindings`, or else its typical value.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    input_blobs: tuple[str, ...]
    expected: tuple[ExpectedOutput, ...]
    weights: tuple[int, ...]  # indices of the constant inputs that each run reads completely
    blobs: Blobs = field(repr=False)
    bindings: Mapping[Symbol, int] = field(default_factory=dict)

    @staticmethod
    def from_arrays(
        views: tuple[Sequence[View], Sequence[View]],
        values: tuple[Sequence[Array], Sequence[Array]],
        flops: int,
    ) -> ReferenceData:
        """Serialize `values` with the layouts of `views`. Both are (inputs, outputs) pairs."""
        blobs = {}

        def serialize_arguments(
            side: int, name: str
        ) -> tuple[tuple[Argument, ...], tuple[str, ...]]:
            arguments, digests = [], []
            for index, (view, value) in enumerate(zip(views[side], values[side], strict=True)):
                memory, offset = _copy_to_flat_memory(view, value, UNWRITTEN_BYTE if side else 0)
                dtype = _TRANSFER_DTYPES.get(view.dtype, view.dtype)
                arguments.append(
                    Argument(TensorSpec(f"{name} {index}", memory.shape, dtype), offset)
                )
                digests.append(compute_digest(blob := memory.view(np.uint8).data))
                blobs[digests[-1]] = blob
            return tuple(arguments), tuple(digests)

        (inputs, input_blobs), (outputs, output_blobs) = (
            serialize_arguments(0, "input"),
            serialize_arguments(1, "output"),
        )
        relative_tolerance = get_relative_tolerance(
            array.dtype.name for array in (*values[0], *values[1])
        )
        expected = tuple(
            ExpectedOutput(
                blob,
                compute_absolute_tolerance(value, relative_tolerance),
                view.dtype == dtypes.BFLOAT16,
            )
            for blob, view, value in zip(output_blobs, views[1], values[1], strict=True)
        )
        weights = (index for index, view in enumerate(views[0]) if view.constant)
        fully_read_weights = tuple(
            index for index in weights if inputs[index].spec.max_shape[0] <= flops
        )
        return ReferenceData(inputs, outputs, input_blobs, expected, fully_read_weights, blobs)

    def make_unchecked(self, bindings: Mapping[Symbol, int]) -> ReferenceData:
        """Return this data for the sizes `bindings`, without its expected outputs."""
        blobs = {digest: self.blobs[digest] for digest in self.input_blobs}
        return replace(self, expected=(), blobs=blobs, bindings=bindings)


@dataclass(frozen=True)
class SizeProbe:
    """Non-typical sizes at which a dynamic kernel's best candidate is timed.

    `select_variant` maps a configuration to the variant that its build runs at these sizes. If
    `make_data` is None, the sizes are too large to time, and the variant is only compiled.
    """

    make_data: Callable[[], ReferenceData] | None
    select_variant: Callable[[Configuration], Configuration]


@dataclass(frozen=True, eq=False)
class Task:
    """A kernel that the model runs `use_count` times.

    The search starts at `configurations[0]`.
    """

    key: str
    configurations: Sequence[Configuration] = field(repr=False)
    data: ReferenceData = field(repr=False)
    use_count: int = 1
    density: tuple[float, ...] = ()
    features: Mapping[str, float] = field(default_factory=dict)  # of the kernel, for the cost model
    probes: Sequence[SizeProbe] = field(default=(), repr=False)


def is_float(array: Array) -> bool:
    return array.dtype.name in dtypes.FLOATS


def _copy_to_flat_memory(view: View, value: Array, pad_value: int) -> tuple[Array, int]:
    """Return `value` stored with the strides of `view`, and its first element's byte offset.

    Bytes between the elements are set to `pad_value`.
    """
    span = view.layout.span
    memory = np.empty(len(span), view.dtype)
    memory.view(np.uint8).fill(pad_value)
    replace(view.layout, offset=-span.start).make_array_view(memory)[...] = value
    return memory, -span.start * memory.itemsize
