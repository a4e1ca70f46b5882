"""Select the tensors to store as int8 or 16-bit floats, for the layers that read those dtypes."""

from collections.abc import Callable, Collection

from relay_like.ir.expr import Call, Expr, Module, find_consumers, list_nodes, replace_args
from relay_like.ops.elementwise import Pointwise
from relay_like.ops.movement import Concat
from relay_like.ops.nn import Conv, Matmul, Windowed
from relay_like.passes.precision.quantized_values import is_max_pool
from relay_like.passes.rejection import Rejection
from relay_like.patterns import apply_views, is_function, match_op, split_views


def is_layer(node: Expr) -> bool:
    """Return whether `node` is a non-constant convolution or matmul."""
    return bool(match_op(node, Conv) or match_op(node, Matmul)) and not node.is_constant


def get_layer_name(layer: Call) -> str:
    return layer.sources[0] if layer.sources else layer.op.name


def list_layers(mod: Module) -> list[Call]:
    return [x for x in list_nodes(mod.main.roots) if isinstance(x, Call) and is_layer(x)]


def find_precision_rejection(layer: Call) -> Rejection | None:
    """Return the reason that `layer` cannot use any reduced precision, or None if it can."""
    if layer.args[0].dtype != "float32":
        return Rejection(f"the input is {layer.args[0].dtype}, not float32")
    if not layer.args[1].is_constant:
        is_swapped = layer.args[0].is_constant
        return Rejection(
            "the weights are the first operand"
            if is_swapped
            else "the layer multiplies two activations"
        )
    if not all(x.size for x in (layer, *layer.args)):
        return Rejection("the layer has an empty operand or result")
    return None


def select_low_precision_tensors(mod: Module, layers: Collection[Expr]) -> dict[Expr, bool]:
    """Select the tensors of `mod` to store in reduced precision for `layers`.

    Each tensor maps to True if all its consumers read the reduced-precision copy, and to False if
    only `layers` do. Between convolutions the value is True, because a kernel stores one result.
    The result of a normalization, such as a transformer's residual stream, stays float32 for its
    other consumers.
    """
    nodes = list_nodes(mod.main.roots)
    consumers, outputs = find_consumers(nodes), set(mod.main.roots)
    feature_maps: set[Expr] = set()
    epilogue_values: set[Expr] = set()  # Single-consumer values in the epilogues of `layers`.
    for node in nodes:
        preserves_layout = match_op(node, Pointwise) or match_op(node, Concat)
        if match_op(node, Windowed) or (
            preserves_layout and not feature_maps.isdisjoint(node.args)
        ):
            feature_maps.add(node)
        is_in_epilogue = match_op(node, Pointwise) and not epilogue_values.isdisjoint(node.args)
        if (node in layers or is_in_epilogue) and len(consumers[node]) == 1 and node not in outputs:
            epilogue_values.add(node)
    full_precision = {split_views(x.args[0])[0] for x in nodes if is_layer(x) and x not in layers}
    full_precision |= {split_views(output)[0] for output in outputs}
    selected: dict[Expr, bool] = {}
    for node in nodes:
        is_addition = is_function(node, "add") and node.dtype == "float32"
        if node in layers:
            x = split_views(node.args[0])[0]
            selected[x] = x in feature_maps and x not in full_precision
        elif is_addition and len(set(node.args) & epilogue_values & feature_maps) == 2:
            # A shortcut branch is stored in memory until the other branch is computed.
            selected[node.args[0]] = True
    return {
        x: is_shared
        for x, is_shared in selected.items()
        if not _is_low_precision_max_pool(x, selected)
    }


def _is_low_precision_max_pool(x: Expr, selected: dict[Expr, bool]) -> bool:
    """Return whether `x` is a max pool of a `selected` tensor, and so needs no rounding."""
    return is_max_pool(x) and selected.get(x.args[0], False)


def rewrite_low_precision_layers(
    mod: Module,
    layers: Collection[Expr],
    round_tensor: Callable[[Expr, Expr], Expr],
    rebuild_layer: Callable[[Call, Expr], Expr],
) -> dict[Expr, Expr]:
    """Map each node of `mod` to its replacement when `layers` read reduced-precision tensors.

    `round_tensor(tensor, value)` returns `value` after a round trip through the storage dtype of
    `tensor`. `rebuild_layer(layer, data)` returns `layer` applied to such `data`.
    """
    selected = select_low_precision_tensors(mod, layers)
    rewritten: dict[Expr, Expr] = {}
    rounded: dict[Expr, Expr] = {}
    for node in list_nodes(mod.main.roots):
        value = node
        if isinstance(node, Call) and node in layers:
            base, views = split_views(node.args[0])
            value = rebuild_layer(node, apply_views(rounded.get(base, rewritten[base]), views))
        elif isinstance(node, Call):
            value = replace_args(node, (rewritten[arg] for arg in node.args))
        if node in selected:
            rounded[node] = round_tensor(node, value)
        rewritten[node] = rounded[node] if selected.get(node) else value
    return rewritten
