"""Compute float16 and bfloat16 operators in float32, as ONNX Runtime's CPU provider does.

A float16 result is a cast of a float32 value, and the next operator reads that value. Intermediate
results therefore do not round or overflow, unless the model casts to float16 itself.
"""

from collections.abc import Mapping, Sequence

from onnx.defs import OpSchema

from relay_like import ops
from relay_like.frontend.decompose.values import fold_if_small
from relay_like.frontend.onnx.converter import Value
from relay_like.frontend.onnx.converters import (
    control_flow,
    indexing,
    quantized,
    random_numbers,
    shapes,
)
from relay_like.ir.expr import Expr, tag_sources
from tir.ir.dtypes import HALF_FLOATS

# These operators depend on the operand's dtype, or only forward values.
_NEVER_WIDENED = frozenset(
    {
        "BitCast",
        "EyeLike",
        *quantized.CONVERTERS,
        *random_numbers.CONVERTERS,
        *control_flow.CONVERTERS,
    }
)
# These operators are exact in float16, so they are widened only to forward an unrounded operand.
_EXACT = frozenset({"Cast", "CastLike", *shapes.CONVERTERS, *indexing.CONVERTERS}) - {
    "ScatterElements",
    "ScatterND",
}


class Float16Widener:
    """Tracks the unrounded float32 value of each float16 result."""

    def __init__(self) -> None:
        self._unrounded: dict[Expr, Expr] = {}  # float16 result -> its float32 value

    def widen_arguments(
        self, schema: OpSchema, arguments: Sequence[Value]
    ) -> tuple[list[Value], dict[str, str]]:
        """Return `arguments` widened, and the 16-bit dtype of each type variable of `schema`."""
        operands = {
            index: value
            for index, value in enumerate(arguments[:1] if schema.name == "CastLike" else arguments)
            if isinstance(value, Expr) and value.dtype in HALF_FLOATS
        }
        is_exact = schema.name in _EXACT and self._unrounded.keys().isdisjoint(operands.values())
        if is_exact or schema.name in _NEVER_WIDENED:
            operands = {}
        widened = list(arguments)
        for index, value in operands.items():
            widened[index] = self._widen(value)
        return widened, {_get_type_variable(schema.inputs, k): x.dtype for k, x in operands.items()}

    def widen_domain_arguments(
        self, op_type: str, arguments: Sequence[Value]
    ) -> list[Value] | None:
        """Return `arguments` of an operator without a schema widened, or None if none needs it."""
        operands = {x for x in arguments if isinstance(x, Expr) and x.dtype in HALF_FLOATS}
        if not operands or op_type in _NEVER_WIDENED:
            return None
        return [self._widen(x) if isinstance(x, Expr) and x in operands else x for x in arguments]

    def _widen(self, value: Expr) -> Expr:
        return self._unrounded.get(value) or ops.cast(value, "float32")

    def downcast_domain_results(
        self, results: Sequence[Value], arguments: Sequence[Value], source: str
    ) -> list[Value]:
        """Cast the float32 `results` to the 16-bit dtype of `arguments`, tagged with `source`."""
        dtype = next(x.dtype for x in arguments if isinstance(x, Expr) and x.dtype in HALF_FLOATS)
        indices = [k for k, x in enumerate(results) if isinstance(x, Expr) and x.dtype == "float32"]
        return self._downcast(results, dict.fromkeys(indices, dtype), source)

    def downcast_results(
        self,
        schema: OpSchema,
        results: Sequence[Value],
        type_variables: Mapping[str, str],
        source: str,
    ) -> list[Value]:
        """Cast `results` typed by `type_variables` to their dtypes, and tag them with `source`."""
        dtypes = {
            index: dtype
            for index in range(len(results) if type_variables else 0)
            if (dtype := type_variables.get(_get_type_variable(schema.outputs, index)))
        }
        return self._downcast(results, dtypes, source)

    def _downcast(
        self, results: Sequence[Value], dtypes: Mapping[int, str], source: str
    ) -> list[Value]:
        tensors = {
            index: fold_if_small(value)
            for index in dtypes
            if isinstance(value := results[index], Expr)
        }
        downcast = list(results)
        for index, unrounded in zip(
            tensors, tag_sources(list(tensors.values()), [source]), strict=True
        ):
            (rounded,) = tag_sources([fold_if_small(ops.cast(unrounded, dtypes[index]))], [source])
            downcast[index], self._unrounded[rounded] = rounded, unrounded
        return downcast


def _get_type_variable(formals: Sequence[OpSchema.FormalParameter], index: int) -> str:
    return formals[min(index, len(formals) - 1)].type_str  # The last may be variadic.
