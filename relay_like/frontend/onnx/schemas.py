"""Validation of nodes against ONNX schemas, and lookup of defaults and function bodies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from loopwright_runtime import UserError
from relay_like.frontend.onnx.converter import SEQUENCE_TYPES, Value, require_tensor
from relay_like.ir.expr import Expr, const

# These operators accept constants of dtypes such as int4 and float8.
_WIDENING_OPERATORS = ("Cast", "DequantizeLinear", "GatherBlockQuantized")
Attributes = Mapping[str, AttributeProto]


def reject_unknown_attributes(attributes: Attributes, known: Sequence[str]) -> None:
    if unknown := [name for name in attributes if name not in known]:
        raise UserError(
            f"unknown attributes {unknown}: the model's opset defines only {sorted(known)}; export "
            "the model again"
        )


def validate_attributes(schema: Any, attributes: Attributes) -> dict[str, AttributeProto]:
    """Check `attributes` against `schema`, and return them with the defaults added."""
    declared = schema.attributes
    reject_unknown_attributes(attributes, list(declared))
    for name, attribute in declared.items():
        if (
            attributes[name].type != int(attribute.type)
            if name in attributes
            else attribute.required
        ):
            raise UserError(
                f"attribute {name!r} is missing or has the wrong type; expected "
                f"{attribute.type.name}"
            )
    defaults = {name: a.default_value for name, a in declared.items() if a.default_value.type}
    return defaults | dict(attributes)


def widen_constant(op_type: str, value: Value) -> Value:
    """Return `value` as int8 or float32, if it has a narrow dtype that `op_type` accepts."""
    if (
        isinstance(value, np.ndarray)
        and op_type in _WIDENING_OPERATORS
        and value.dtype.isbuiltin == 2
    ):
        return const(value.astype("int8" if "int" in value.dtype.name else "float32"))
    return value


def validate_arguments(schema: OpSchema, inputs: Sequence[Value]) -> list[Value]:
    """Check the count and kinds of `inputs` against `schema`, and return them as arguments."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise UserError(
            f"the node has {len(inputs)} inputs, but the model's opset allows {schema.min_input} "
            f"to {schema.max_input}"
        )
    formals, arguments = schema.inputs, []
    for index, value in enumerate(inputs):
        formal = formals[min(index, len(formals) - 1)]
        value = widen_constant(schema.name, value)
        if isinstance(value, Expr):
            is_allowed = not all(name.startswith("seq") for name in formal.types)
        elif value is None:
            is_allowed = formal.option == OpSchema.FormalParameterOption.Optional
            is_allowed |= any(name.startswith("optional") for name in formal.types)
        else:
            is_allowed = isinstance(value, SEQUENCE_TYPES) and any(
                "seq" in name for name in formal.types
            )
        if not is_allowed:
            require_tensor(value)
            raise UserError(f"input {formal.name!r} must be a sequence, but is a tensor")
        arguments.append(value)
    return arguments


def get_function_body(
    schema: Any,
    node: onnx.NodeProto,
    arguments: Sequence[Value],
    attributes: Attributes,
    opset: int,
) -> onnx.FunctionProto:
    """Return the function body that `schema` defines for `node` in `opset`."""

    def select_version(available: Sequence[int]) -> int:
        return max((version for version in available if version <= opset), default=min(available))

    function = onnx.FunctionProto()
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            select_version(schema.function_opset_versions)
        )
        function.ParseFromString(body)
        return function
    inputs = [name * (value is not None) for name, value in zip(node.input, arguments, strict=True)]
    resolved = onnx.helper.make_node(node.op_type, inputs, node.output)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    types = [
        onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)),
            [size if isinstance(size, int) else None for size in value.shape],
        )
        if isinstance(value, Expr)
        else onnx.TypeProto()
        for value in arguments
    ]
    body = schema.get_context_dependent_function_with_opset_version(
        select_version(schema.context_dependent_function_opset_versions),
        resolved.SerializeToString(),
        [proto.SerializeToString() for proto in types],
    )
    function.ParseFromString(body)
    if not function.node:
        raise UserError(
            f"ONNX defines no function body for {node.op_type} with the attributes "
            f"{sorted(attributes)} and these input types"
        )
    return function
