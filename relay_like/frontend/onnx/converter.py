"""The ONNX converter interface.

A converter takes a node's inputs as positional arguments and its attributes as keywords, including
the schema's defaults. One parameter thus covers an attribute that became an input in a later opset.
A `version` parameter receives the opset that introduced the operator's definition, and an `outputs`
parameter receives the node's output count.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from relay_like.frontend.onnx.protos import validate_dtype
from relay_like.ir.expr import Array, Expr


@dataclass(frozen=True)
class StackedSequence:
    """A sequence of run-time length, whose tensors lie along the first axis of `stacked`."""

    stacked: Expr


@dataclass(frozen=True)
class AppendedSequence:
    """In a loop's body, the carried sequence that `origin` identifies, followed by `tensors`."""

    origin: object
    tensors: tuple[Expr, ...]


@dataclass(frozen=True)
class RaggedSequence:
    """A sequence of run-time length, whose tensors are `concatenated` along `axis`."""

    concatenated: Expr
    axis: int


SEQUENCE_TYPES = (tuple, StackedSequence, AppendedSequence, RaggedSequence)
# A tensor, a sequence of tensors, an empty optional, or a constant of an unsupported dtype.
Value = Expr | tuple[Expr, ...] | StackedSequence | AppendedSequence | RaggedSequence | None | Array
Converter = Callable[..., Any]  # Returns one value, or a list with a value per output.
Subgraph = Callable[[Sequence[Value]], list[Value]]
CustomOps = Mapping[str, Callable[..., Expr | Sequence[Expr]]]


def require_tensor(value: Value) -> Expr:
    """Return `value` if it is a tensor of a supported dtype, or raise a `UserError`."""
    if isinstance(value, np.ndarray):
        validate_dtype("string" if value.dtype.kind in "OU" else value.dtype.name)
    if not isinstance(value, Expr):
        actual_kind = "an empty optional" if value is None else "a sequence"
        raise UserError(f"expected a tensor, but got {actual_kind}")
    return value


def parse_pads[Amount](
    pads: Sequence[Amount] | None, rank: int
) -> list[tuple[Amount | int, Amount | int]]:
    """Convert ONNX `pads` (all starts, then all ends) to `rank` (before, after) pairs."""
    flat: Sequence[Amount | int] = pads or [0] * (2 * rank)
    if len(flat) != 2 * rank:
        raise UserError(
            f"pads={list(flat)} must have {2 * rank} values: a start and an end for each axis"
        )
    return list(zip(flat[:rank], flat[rank:], strict=True))
