"""The ATen converter table. A name without an overload matches all of its overloads."""

import functools
import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch

from relay_like.frontend.pytorch.converter import Converter
from relay_like.frontend.pytorch.converters import (
    complex_numbers,
    control_flow,
    data_dependent,
    elementwise,
    images,
    indexing,
    layers,
    random_numbers,
    recurrent,
    reductions,
    searching,
    shapes,
    signals,
)
from relay_like.ir.expr import Expr
from relay_like.ops.elementwise import promote_float16

FAMILIES: Mapping[str, Mapping[str, Converter]] = {
    "Element-wise": elementwise.CONVERTERS,
    "Shapes and constants": shapes.CONVERTERS,
    "Indexing": indexing.CONVERTERS | searching.CONVERTERS,
    "Data-dependent shapes": data_dependent.CONVERTERS,
    "Reductions and normalization": reductions.CONVERTERS,
    "Convolution, pooling, products and attention": layers.CONVERTERS,
    "Images": images.CONVERTERS,
    "Recurrent layers": recurrent.CONVERTERS,
    "Control flow": control_flow.CONVERTERS,
    "Signals": signals.CONVERTERS,
    "Random numbers": random_numbers.CONVERTERS,
}
CONVERTERS = {name: convert for family in FAMILIES.values() for name, convert in family.items()}
COMPLEX_CONVERTERS = complex_numbers.CONVERTERS | signals.CONVERTERS

# These decompose into several steps, between which a float16 result must not round or overflow.
_COMPUTED_IN_FLOAT32 = frozenset(
    {
        *("addmm", "convolution", "linear", "_cdist_forward"),
        *(name for name in reductions.CONVERTERS if "_norm" in name),
        *(name for name in images.CONVERTERS if "nearest" not in name),
        *recurrent.CONVERTERS,
    }
)

# torch would decompose these into forms that run slowly, or that take long to trace.
PRESERVED_OPERATORS = frozenset(
    {
        *("scaled_dot_product_attention.default", "linear.default", "mish.default"),
        *("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input", "unfold.default"),
        *("hardsigmoid.default", "hardswish.default", "roll.default", "istft.default"),
        "select_scatter.default",
        *(f"{mode}_pad{rank}d.default" for mode in ("reflection", "replication") for rank in "123"),
        *(name for name in CONVERTERS if "upsample" in name),
    }
)

# The node's metadata has the result dtype, and the compiler selects the memory layout.
_UNUSED_KEYWORDS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def get_keyword_arguments(node: torch.fx.Node) -> dict[str, Any]:
    return {name: value for name, value in node.kwargs.items() if name not in _UNUSED_KEYWORDS}


def has_complex_tensor(node: torch.fx.Node) -> bool:
    """Return whether an operand or the result of `node` is a complex tensor."""
    values = (x.meta.get("val") for x in (node, *node.all_input_nodes))
    return any(isinstance(value, torch.Tensor) and value.is_complex() for value in values)


def find_converter(node: torch.fx.Node) -> Converter | None:
    """Return the converter for `node`, or None if its operator or overload is unsupported."""
    if node.target is operator.getitem:
        return lambda context, results, index: results[index]
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return None if node.kwargs else CONVERTERS.get(f"higher_order.{node.target.__name__}")
    namespace, _, name = str(node.target).partition(".")
    if namespace != "aten":
        name = str(node.target).removesuffix(".default")
    converters = COMPLEX_CONVERTERS if has_complex_tensor(node) else CONVERTERS
    name = name if name in converters or namespace != "aten" else name.partition(".")[0]
    convert = converters.get(name)
    if convert is None or (namespace != "aten" and "." not in name):
        return None
    try:
        inspect.signature(convert).bind(node, *node.args, **get_keyword_arguments(node))
    except TypeError:
        return None  # An overload with other arguments.
    return (
        functools.partial(_convert_in_float32, convert) if name in _COMPUTED_IN_FLOAT32 else convert
    )


def _convert_in_float32(convert: Converter, *args: Any, **keywords: Any) -> Any:
    def promote_argument(value: Any) -> Any:
        if isinstance(value, list):
            return [promote_argument(item) for item in value]
        return promote_float16(value) if isinstance(value, Expr) else value

    return convert(
        *map(promote_argument, args),
        **{name: promote_argument(value) for name, value in keywords.items()},
    )
