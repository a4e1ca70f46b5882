"""Operator lookup: custom converters, local functions, standard schemas and other domains."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx
from onnx.defs import OpSchema

from loopwright_runtime import UserError
from relay_like.frontend.onnx import domains, gguf_blocks, protos
from relay_like.frontend.onnx.converter import Converter, CustomOps
from relay_like.frontend.onnx.converters import (
    attention,
    control_flow,
    data_dependent,
    elementwise,
    images,
    indexing,
    layers,
    quantized,
    random_numbers,
    recurrent,
    reductions,
    shapes,
    signal,
)

MIN_OPSET, MAX_OPSET = 7, 29

FAMILIES: Mapping[str, Mapping[str, Converter]] = {
    "Element-wise": elementwise.CONVERTERS,
    "Shapes and constants": shapes.CONVERTERS,
    "Indexing": indexing.CONVERTERS,
    "Data-dependent shapes": data_dependent.CONVERTERS,
    "Reductions and normalization": reductions.CONVERTERS,
    "Convolution, pooling and products": layers.CONVERTERS,
    "Images": images.CONVERTERS,
    "Attention": attention.CONVERTERS,
    "Recurrent layers": recurrent.CONVERTERS,
    "Signals": signal.CONVERTERS,
    "Random numbers": random_numbers.CONVERTERS,
    "Quantization": quantized.CONVERTERS | gguf_blocks.CONVERTERS,
    "Control flow and sequences": control_flow.CONVERTERS,
}
CONVERTERS = {name: convert for family in FAMILIES.values() for name, convert in family.items()}

_DOMAIN_HINTS = {
    "com.microsoft.nchwc": " (specific to one CPU; save the model with ORT_ENABLE_EXTENDED)",
}
REJECTION_REASONS = {
    "ImageDecoder": "decode images before the model",
}

# These apply to training or 8-bit floats, or set a compute precision (always at least float32).
UNUSED_ATTRIBUTES = frozenset({"momentum", "saturate", "round_mode", "stash_type"})


@dataclass(frozen=True)
class UnsupportedOperator:
    """An operator that cannot be imported, with its description for error messages."""

    description: str


@dataclass(frozen=True)
class DomainOperator:
    """An operator outside the standard schemas, which its converter's signature describes."""

    convert: Converter


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@functools.cache
def get_parameter_names(convert: Converter) -> frozenset[str]:
    return frozenset(inspect.signature(convert).parameters)


@functools.cache
def find_standard_schema(op_type: str, opset: int) -> OpSchema | UnsupportedOperator:
    """Return the latest schema of `op_type` up to `opset`, or the reason it is unsupported."""
    if op_type in REJECTION_REASONS:
        return UnsupportedOperator(f"{op_type} ({REJECTION_REASONS[op_type]})")
    if not onnx.defs.has(op_type):
        return UnsupportedOperator(op_type)
    if 1 <= opset <= onnx.defs.onnx_opset_version():
        if not onnx.defs.has(op_type, opset):
            return UnsupportedOperator(f"{op_type} (not in the model's opset, {opset})")
        schema = onnx.defs.get_schema(op_type, opset)
        supported_schema = onnx.defs.get_schema(
            op_type, min(max(opset, MIN_OPSET), onnx.defs.onnx_opset_version())
        )
        if schema.since_version == supported_schema.since_version <= MAX_OPSET:
            return (
                schema
                if op_type in CONVERTERS or has_body(schema)
                else UnsupportedOperator(op_type)
            )
    return UnsupportedOperator(
        f"{op_type} (of opset {opset}; export with opset {MIN_OPSET} to {MAX_OPSET})"
    )


@dataclass(frozen=True)
class OperatorRegistry:
    """The custom converters and local functions that are available to a model."""

    custom: CustomOps
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]

    @staticmethod
    def from_model(model: onnx.ModelProto, custom: CustomOps) -> OperatorRegistry:
        for name, convert in custom.items():
            if not (isinstance(name, str) and callable(convert)):
                raise UserError(
                    f"custom_ops must map names to functions, not {name!r}: {convert!r}"
                )
        functions = {(protos.get_domain(f), f.name, f.overload): f for f in model.functions}
        return OperatorRegistry(custom, functions)

    def find_definition(
        self, node: onnx.NodeProto, versions: Mapping[str, int]
    ) -> Converter | onnx.FunctionProto | OpSchema | DomainOperator | UnsupportedOperator:
        domain, op_type = protos.get_domain(node), str(node.op_type)
        for name in (f"{domain}::{op_type}", op_type):
            if name in self.custom:
                return self.custom[name]
        if (domain, op_type, node.overload) in self.functions:
            return self.functions[domain, op_type, node.overload]
        standard = (
            UnsupportedOperator(f"{domain}::{op_type}{_DOMAIN_HINTS.get(domain, '')}")
            if domain
            else find_standard_schema(op_type, versions.get("", 0))
        )
        if isinstance(standard, UnsupportedOperator) and (domain, op_type) in domains.CONVERTERS:
            return DomainOperator(domains.CONVERTERS[domain, op_type])
        return standard

    def find_unsupported(
        self, nodes: Iterable[onnx.NodeProto], versions: Mapping[str, int]
    ) -> dict[str, list[str]]:
        """Map each unsupported operator in `nodes` to the labels of the nodes that use it.

        Subgraphs and local functions are searched too.
        """
        uses, visited = defaultdict(list), set()
        worklist = [(node, versions) for node in nodes]
        for node, opsets in worklist:
            definition = self.find_definition(node, opsets)
            if isinstance(definition, UnsupportedOperator):
                uses[definition.description].append(protos.get_node_label(node))
            elif isinstance(definition, onnx.FunctionProto) and id(definition) not in visited:
                visited.add(id(definition))
                worklist += (
                    (inner, {**opsets, **protos.get_opset_versions(definition)})
                    for inner in definition.node
                )
            worklist += (
                (inner, opsets) for graph in protos.iter_subgraphs(node) for inner in graph.node
            )
        return uses
