"""The elements of a kernel program: buffers, strided locations in them, and kernel calls."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from relay_like.ir.expr import Array, Expr
from schedules import Workload
from tir import Size, sizes
from tir.ir.layout import Layout


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array of `size` elements, compared by identity.

    `space` states whether it is the model's input or output at `index`, the current or next value
    of the state at `index`, a temporary in the arena, or a constant with the contents `value`.
    """

    space: Literal["input", "output", "state", "next_state", "arena", "weights"]
    size: Size
    dtype: str
    index: int = 0
    value: Array | None = field(default=None, repr=False)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        """The maximum size in bytes over the ranges of the symbols."""
        return sizes.get_max(self.size) * self.itemsize


@dataclass(frozen=True)
class Location:
    """The elements of `buffer` that `layout` addresses."""

    buffer: Buffer
    layout: Layout

    @staticmethod
    def for_node(
        node: Expr, space: Literal["input", "output", "arena"] = "arena", index: int = 0
    ) -> Location:
        """Return a dense location for `node` in a new buffer."""
        return Location(Buffer(space, node.size, node.dtype, index), Layout.dense(node.shape))

    @property
    def is_static_constant(self) -> bool:
        """Whether the same elements of a constant are addressed at every run-time size."""
        layout = self.layout
        extents = (layout.offset, layout.stored_size, *layout.strides)
        return self.buffer.value is not None and sizes.is_static(extents)

    def with_layout(self, layout: Layout) -> Location:
        return replace(self, layout=layout)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A call of `workload`, with one location for each of its input and output views.

    `results` lists the graph node that each of `outputs` stores. `sources` names the nodes of the
    imported model and `operators` the fused operators; both are for reports only. `is_copy` marks a
    kernel that lowering inserted to move data, which computes no node. `is_coalescible` marks a
    copy of one whole tensor, which is unnecessary if the source and destination can share a buffer.
    """

    workload: Workload
    inputs: tuple[Location, ...]
    outputs: tuple[Location, ...]
    results: tuple[Expr, ...]
    sources: tuple[str, ...]
    operators: tuple[str, ...]
    is_copy: bool = False
    is_coalescible: bool = False

    @property
    def arguments(self) -> tuple[Location, ...]:
        return self.inputs + self.outputs

    @property
    def output_size(self) -> Size:
        """The number of elements written. The kernel is skipped if this number is 0."""
        return sum(sizes.compute_product(x.layout.shape) for x in self.outputs)
