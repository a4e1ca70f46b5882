"""Validation of the scalar arguments that eager PyTorch rejects for an integer dtype.

Tracing does not check their range, and decomposition then turns them into operands that wrap.
"""

from typing import Any, TypeGuard

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from loopwright_runtime import UserError
from relay_like.frontend.pytorch.symbolic import get_traced_value, is_data_dependent

_VALUE_TYPES = ("number", "float", "Tensor")  # In ATen's schemas, `int` is a size or an axis.


def check_scalars(program: ExportedProgram) -> None:
    """Raise a `UserError` for a call that fails in eager mode because of a scalar's value."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
                _check_call(node, node.target)


def _check_call(node: Node, operator: Any) -> None:
    examples = [item.meta.get("val") for item in (node, *node.all_input_nodes)]
    limits = [torch.iinfo(item.dtype).max for item in examples if _is_integer_tensor(item)]
    if not limits or is_data_dependent(examples):
        return
    types = {parameter.name: str(parameter.type) for parameter in operator._schema.arguments}
    arguments = dict(zip(types, node.args, strict=False)) | node.kwargs
    scalars = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, int | float)
        and not 0 <= value <= min(limits)
        and types[name].removeprefix("Optional[").removesuffix("]") in _VALUE_TYPES
    }
    if not scalars or (error := _run_eagerly(operator, arguments)) is None:
        return
    # Each operator has its own rule. The second call rules out a failure that the zeros cause.
    if _run_eagerly(operator, arguments | dict.fromkeys(scalars, 1)) is None:
        values = ", ".join(f"{name}={value}" for name, value in scalars.items())
        raise UserError(
            f"node {node.name!r} ({operator}): PyTorch rejects {values} ({error}); "
            "use a value in the range of the tensor's dtype, or cast the tensor to a wider dtype"
        )


def _is_integer_tensor(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and "int" in str(value.dtype)


def _run_eagerly(operator: Any, arguments: dict[str, Any]) -> Exception | None:
    """Call `operator` with zeros for its tensor `arguments`, and return its error or None."""

    def create_zeros(operand: Node) -> Any:
        example = operand.meta["val"]
        if not isinstance(example, torch.Tensor):
            return get_traced_value(example)
        return torch.zeros(
            list(map(get_traced_value, example.shape)), dtype=example.dtype, device="cpu"
        )

    keywords: Any = map_arg(arguments, create_zeros)
    try:
        operator(**keywords)
    except (RuntimeError, ValueError, IndexError, OverflowError) as error:
        return error
    return None
