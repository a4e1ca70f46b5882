"""Matrix and tensor products: Gemm, Einsum, attention heads and determinants."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from loopwright_runtime import UserError
from relay_like import ops
from relay_like.frontend.decompose.arithmetic import multiply_by_scalar
from relay_like.frontend.decompose.movement import (
    expand,
    extract_diagonal,
    repeat_elements,
    squeeze,
)
from relay_like.frontend.decompose.reductions import find_extremum_index
from relay_like.frontend.decompose.tables import iota
from relay_like.frontend.decompose.values import full, make_unroll_range, promote_to_float
from relay_like.ir.expr import Expr
from relay_like.ops.axes import broadcast_shape
from relay_like.ops.elementwise import promote_float16
from tir import Size
from tir.ir.sizes import compute_product

_EINSUM_TERM_PATTERN = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def gemm(a: Expr, b: Expr, c: Expr | None, alpha: float = 1, beta: float = 1) -> Expr:
    """Compute `alpha * (a @ b) + beta * c`, where `c` is optional."""
    operands = (a, b) if alpha == 1 else map(promote_float16, (a, b))
    product = ops.cast(multiply_by_scalar(ops.matmul(*operands), alpha), a.dtype)
    if c is None or beta == 0:
        return product
    if broadcast_shape(c.shape, product.shape) != product.shape:
        raise UserError(f"the addend of shape {c.shape} does not broadcast to {product.shape}")
    return ops.add(product, multiply_by_scalar(c, beta))


def apply_linear(x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    """Compute `x @ weight.T + bias`, where `weight` is [output features, input features]."""
    product = ops.matmul(x, ops.transpose(weight))
    return product if bias is None else ops.add(product, bias)


def repeat_kv_heads(x: Expr, head_count: Size) -> Expr:
    """Repeat the heads of `x`, [..., heads, length, features], to `head_count`."""
    if head_count % x.shape[-3]:
        raise UserError(
            f"the query head count {head_count} is not a multiple of the key/value head count "
            f"{x.shape[-3]}"
        )
    return repeat_elements(x, [*[1] * (x.ndim - 3), head_count // x.shape[-3], 1, 1])


class _LabeledTensor(NamedTuple):
    """A tensor with a label for each axis. Ellipsis axes are labeled "-1", "-2" and so on."""

    x: Expr
    labels: list[str]

    def transpose_to_labels(self, order: Sequence[str]) -> Expr:
        return ops.transpose(self.x, [self.labels.index(label) for label in order])

    def sum_other_labels(self, kept: Collection[str]) -> _LabeledTensor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _LabeledTensor(ops.reduce_sum(self.x, axes), [k for k in self.labels if k in kept])


def _parse_labels(term: str, rank: int) -> list[str]:
    """Return the axis labels that the einsum `term` assigns to a tensor of `rank` axes."""
    parts = _EINSUM_TERM_PATTERN.fullmatch(term)
    if parts is not None:
        head, dots, tail = parts.groups()
        labels = [*head, *map(str, range(len(head + tail) - rank, 0) if dots else ()), *tail]
        if len(labels) == rank:
            return labels
    raise UserError(f"einsum term {term!r} is invalid for a tensor of rank {rank}")


def _deduplicate_labels(x: Expr, labels: list[str], sizes: Mapping[str, Size]) -> _LabeledTensor:
    """Remove the broadcast axes of `x`, and extract the diagonal of each repeated label."""
    full_axes = [axis for axis, label in enumerate(labels) if x.shape[axis] == sizes[label]]
    x, labels = (
        squeeze(x, set(range(x.ndim)) - set(full_axes)),
        [labels[axis] for axis in full_axes],
    )
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = extract_diagonal(x, first, second)
        labels = [k for axis, k in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return _LabeledTensor(x, labels)


def _contract_operands(
    a: _LabeledTensor, b: _LabeledTensor, kept: Collection[str], sizes: Mapping[str, Size]
) -> _LabeledTensor:
    """Multiply `a` by `b`, and sum over the labels that are not in `kept`."""
    a, b = a.sum_other_labels({*kept, *b.labels}), b.sum_other_labels({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def reshape_to_matrix(operand: _LabeledTensor, *label_groups: list[str]) -> Expr:
        groups = [*([label] for label in batch), *label_groups]
        shape = [compute_product(sizes[label] for label in group) for group in groups]
        return ops.reshape(
            operand.transpose_to_labels([label for group in groups for label in group]), shape
        )

    combine = ops.matmul if inner else ops.multiply
    product = combine(reshape_to_matrix(a, rows, inner), reshape_to_matrix(b, inner, columns))
    labels = batch + rows + columns
    return _LabeledTensor(ops.reshape(product, [sizes[label] for label in labels]), labels)


def einsum(equation: str, operands: Sequence[Expr]) -> Expr:
    """Evaluate `equation` as pairwise matrix products of `operands`, from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise UserError(
            f"einsum equation {equation!r} has {left.count(',') + 1} input terms, but the operand "
            f"count is {len(operands)}"
        )
    terms = [
        (x, _parse_labels(term, x.ndim)) for x, term in zip(operands, left.split(","), strict=True)
    ]
    sizes: dict[str, Size] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
    if not arrow:
        right = "..." + "".join(sorted(label for label in sizes if left.count(label) == 1))
    ellipsis_rank = sum(label.startswith("-") for label in sizes) if "..." in right else 0
    output = _parse_labels(right, len(right.replace("...", "")) + ellipsis_rank)
    if len(set(output) & set(sizes)) != len(output):
        raise UserError(
            f"the output term of einsum equation {equation!r} has a label that is repeated or is "
            "in no input term"
        )
    result, *remaining = (_deduplicate_labels(x, labels, sizes) for x, labels in terms)
    for k, operand in enumerate(remaining):
        kept = {*output, *(label for later in remaining[k + 1 :] for label in later.labels)}
        result = _contract_operands(result, operand, kept, sizes)
    return result.sum_other_labels(output).transpose_to_labels(output)


def compute_determinant(x: Expr) -> Expr:
    """Compute the determinant of `x` by unrolled Gaussian elimination with row pivoting."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise UserError(
            f"a determinant requires square matrices, but the input has shape {x.shape}"
        )
    submatrix = promote_to_float(x)
    factors = [full((*x.shape[:-2], 1, 1), 1, submatrix.dtype)]
    for _ in make_unroll_range(x.shape[-1], "the matrix size"):
        pivot_index = find_extremum_index(
            "max", ops.absolute(ops.slice_axis(submatrix, -1, 0, 1)), -2, keepdims=True
        )
        row = ops.gather_elements(submatrix, expand(pivot_index, submatrix.shape[-1:]), -2)
        swapped = ops.where(
            ops.equal(iota(submatrix, -2), pivot_index),
            ops.slice_axis(submatrix, -2, 0, 1),
            submatrix,
        )
        pivot, below = ops.slice_axis(row, -1, 0, 1), ops.slice_axis(swapped, -2, 1, None)
        factors.append(ops.where(ops.equal(pivot_index, 0), pivot, ops.negative(pivot)))
        ratios = ops.divide(
            ops.slice_axis(below, -1, 0, 1), ops.where(ops.equal(pivot, 0), 1, pivot)
        )
        submatrix = ops.slice_axis(ops.subtract(below, ops.multiply(ratios, row)), -1, 1, None)
    return ops.cast(ops.reshape(functools.reduce(ops.multiply, factors), x.shape[:-2]), x.dtype)
