"""Random operators, which draw from the model's random state and not from a torch generator."""

from typing import Any

import torch

from relay_like import ops
from relay_like.frontend.decompose.data_dependent.scope import allocate_random_stream
from relay_like.frontend.decompose.signals import noise
from relay_like.frontend.decompose.values import full
from relay_like.frontend.pytorch.converter import Converter, NodeContext, Operand, cast_operand
from relay_like.ir.expr import Expr, const
from tir import Size


def _convert_uniform(context: NodeContext, template: Any, low: float = 0, high: float = 1) -> Expr:
    return noise.draw_uniform(context.shape, context.dtype, allocate_random_stream(), low, high)


def _convert_normal(
    context: NodeContext, mean: Expr | float = 0, std: Expr | float = 1, size: Any = None
) -> Expr:
    return noise.draw_normal(context.shape, context.dtype, allocate_random_stream(), mean, std)


def _convert_normal_like(
    context: NodeContext, template: Any, mean: float = 0, std: float = 1
) -> Expr:
    return _convert_normal(context, mean, std)


def _convert_exponential(context: NodeContext, template: Expr, lambd: float = 1) -> Expr:
    return noise.draw_exponential(context.shape, context.dtype, allocate_random_stream(), lambd)


def _draw_integers(context: NodeContext, low: Size, high: Size) -> Expr:
    return noise.draw_integers(context.shape, allocate_random_stream(), low, high)


def _convert_bernoulli(context: NodeContext, template: Expr, p: Operand = 0.5) -> Expr:
    probability = p if isinstance(p, Expr) else cast_operand(p, "float32")
    return noise.draw_bernoulli(context.shape, allocate_random_stream(), probability)


def _convert_multinomial(
    context: NodeContext, weights: Expr, num_samples: Size, replacement: bool = False
) -> Expr:
    is_distinct = not replacement and num_samples != 1
    draw = noise.draw_distinct_categories if is_distinct else noise.draw_categories
    return draw(weights, num_samples, allocate_random_stream())


def _convert_permutation(context: NodeContext, count: Size) -> Expr:
    return ops.argsort(ops.random_bits((count,), allocate_random_stream()))


def _convert_dropout(context: NodeContext, x: Expr, p: float, train: bool | None) -> list[Expr]:
    if not p or train is False:
        return [x, full(x.shape, True, "bool")]
    return list(noise.apply_dropout(x, const(p, "float64"), allocate_random_stream()))


def is_random(node: torch.fx.Node) -> bool:
    """Return whether `node` is one of CONVERTERS, and its result depends on a generator."""
    name = str(node.target).removeprefix("aten.")
    if name.startswith("native_dropout"):
        return bool(node.args[1]) and node.args[2] is not False
    return name in CONVERTERS or name.partition(".")[0] in CONVERTERS


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _convert_uniform),
    **dict.fromkeys(("randn", "randn_like", "normal_functional"), _convert_normal_like),
    **dict.fromkeys(("bernoulli.p", "bernoulli.Tensor"), _convert_bernoulli),
    "bernoulli.default": lambda context, p: _convert_bernoulli(context, p, p),
    "exponential": _convert_exponential,
    "multinomial": _convert_multinomial,
    "native_dropout": _convert_dropout,
    "normal": _convert_normal,
    "randint.default": lambda context, high, size: _draw_integers(context, 0, high),
    "randint.low": lambda context, low, high, size: _draw_integers(context, low, high),
    "randint_like.default": lambda context, x, high: _draw_integers(context, 0, high),
    "randint_like.low_dtype": lambda context, x, low, high: _draw_integers(context, low, high),
    "randperm": _convert_permutation,
}
