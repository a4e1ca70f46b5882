"""The description of a benchmark case, and the ONNX model and inputs that it stands for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from relay_like import Dim

SCALES = ("small", "usual", "tenfold")
MAX_PEER_OPSET = 28
DOMAIN_VERSIONS = {"com.microsoft": 1, "ai.onnx.ml": 3}


class Scaled(NamedTuple):
    """A size at each of `SCALES`."""

    small: int
    usual: int
    tenfold: int

    def derive(self, function: Callable[[int], int]) -> Scaled:
        return Scaled(*map(function, self))


def resolve_sizes(value: Any, scale: str) -> Any:
    """Return `value` with each `Scaled`, also inside a list or tuple, replaced by its size."""
    if isinstance(value, Scaled):
        return getattr(value, scale)
    if isinstance(value, list | tuple):
        return [resolve_sizes(item, scale) for item in value]
    return value


@dataclass(frozen=True)
class Operand:
    """A tensor of `values`, or else of uniform pseudo-random values in [`low`, `high`)."""

    shape: tuple[int | Scaled, ...]
    dtype: str = "float32"
    low: float = -3
    high: float | Scaled = 3
    is_constant: bool = False
    values: Any = None  # Nested lists of numbers, or a function of the shape and a generator.

    def make_array(self, scale: str, seed: int) -> np.ndarray:
        shape, generator = resolve_sizes(self.shape, scale), np.random.default_rng(seed)
        if callable(self.values):
            return np.asarray(self.values(shape, generator), self.dtype)
        if self.values is not None:
            return np.asarray(resolve_sizes(self.values, scale), self.dtype)
        fractions, high = generator.random(shape, np.float32), resolve_sizes(self.high, scale)
        if self.dtype == "bool":
            return np.asarray(fractions < 0.5)
        values = fractions * (high - self.low) + self.low
        is_integer = np.dtype(self.dtype).kind in "iu"
        return np.asarray(
            np.minimum(np.floor(values), high - 1) if is_integer else values, self.dtype
        )


def make_input(*shape: int | Scaled, **options: Any) -> Operand:
    return Operand(shape, **options)


def make_weight(*shape: int | Scaled, **options: Any) -> Operand:
    return Operand(shape, **{"low": -0.1, "high": 0.1, "is_constant": True} | options)


def make_indices(*shape: int | Scaled, high: int | Scaled, dtype: str = "int64") -> Operand:
    return Operand(shape, dtype, 0, high)


def make_constant(values: Any, dtype: str = "int64") -> Operand:
    return Operand((), dtype, is_constant=True, values=values)


@dataclass(frozen=True)
class Case:
    """One node of `operator` ("Type" or "domain::Type"), with the inputs x0, x1 and so on.

    `nodes`, in ONNX's text syntax, replaces the single node, and computes y0, y1 and so on.
    `peer_nodes` does so for ONNX Runtime only, where that has no kernel for the operator.
    """

    operator: str
    variant: str
    operands: Sequence[Operand | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    output_count: int = 1
    opset: int = 23
    nodes: str | None = None
    peer_nodes: str | None = None
    tolerance: float = 1e-4  # Of the largest output. At least 1 is absolute, for quantized values.
    is_random: bool = False  # Only the types of the outputs are compared.
    is_dynamic: bool = False  # One library serves all scales.

    @property
    def name(self) -> str:
        words = (self.operator.rpartition(":")[2], self.variant, "dynamic" * self.is_dynamic)
        return " ".join(filter(None, words))

    def with_options(self, **options: Any) -> Case:
        return replace(self, **options)

    def with_dynamic_twin(self) -> list[Case]:
        return [self, replace(self, is_dynamic=True)]

    def make_feeds(self, scale: str) -> dict[str, np.ndarray]:
        return self._make_arrays(scale, is_constant=False)

    def get_input_shapes(self, scale: str) -> dict[str, list[Any]]:
        """Return the shapes to import with: those at `scale`, or ranges over all scales."""
        shapes = {name: x.shape for name, x in self._get_operands(is_constant=False).items()}
        if not self.is_dynamic:
            return {name: resolve_sizes(shape, scale) for name, shape in shapes.items()}
        scaled = dict.fromkeys(
            x for shape in shapes.values() for x in shape if isinstance(x, Scaled)
        )
        dims = {x: Dim(x.small, x.tenfold, typical=x.usual) for x in scaled}
        return {name: [dims.get(x, x) for x in shape] for name, shape in shapes.items()}

    def make_model(self, scale: str, for_peer: bool = False) -> onnx.ModelProto:
        outputs = [f"y{index}" for index in range(self.output_count)]
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype)),
                [
                    None if isinstance(x, Scaled) and self.is_dynamic else resolve_sizes(x, scale)
                    for x in operand.shape
                ],
            )
            for name, operand in self._get_operands(is_constant=False).items()
        ]
        constants = self._make_arrays(scale, is_constant=True)
        graph = helper.make_graph(
            self._make_nodes(scale, outputs, for_peer),
            "main",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        versions = {
            "": min(self.opset, MAX_PEER_OPSET) if for_peer else self.opset
        } | DOMAIN_VERSIONS
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _make_nodes(self, scale: str, outputs: list[str], for_peer: bool) -> list[onnx.NodeProto]:
        if text := (for_peer and self.peer_nodes) or self.nodes:
            return list(onnx.parser.parse_graph(f"main () => () {{ {text} }}").node)
        domain, _, op_type = self.operator.rpartition("::")
        inputs = [f"x{index}" if x else "" for index, x in enumerate(self.operands)]
        attributes = {key: resolve_sizes(x, scale) for key, x in self.attributes.items()}
        return [helper.make_node(op_type, inputs, outputs, domain=domain, **attributes)]

    def _get_operands(self, is_constant: bool) -> dict[str, Operand]:
        operands = enumerate(self.operands)
        return {f"x{index}": x for index, x in operands if x and x.is_constant == is_constant}

    def _make_arrays(self, scale: str, is_constant: bool) -> dict[str, np.ndarray]:
        operands = self._get_operands(is_constant)
        return {name: x.make_array(scale, int(name[1:])) for name, x in operands.items()}


def make_case(operator: str, variant: str, *operands: Operand | None, **attributes: Any) -> Case:
    return Case(operator, variant, operands, attributes)
