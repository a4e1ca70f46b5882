"""The graph passes, in the order that they run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import schedules
from loopwright_runtime import UserError
from loopwright_runtime.errors import suggest_names
from relay_like.ir.expr import Module, list_functions
from relay_like.passes.attention.normalize import normalize_attention
from relay_like.passes.attention.rotary import fuse_rotations
from relay_like.passes.bodies import bind_body_constants, run_on_functions
from relay_like.passes.layout.channels_last import propagate_channels_last
from relay_like.passes.layout.fold_shuffles import fold_shuffles
from relay_like.passes.layout.sink_reshapes import sink_reshapes
from relay_like.passes.legalize import legalize_anchors
from relay_like.passes.precision.fold_requantize import fold_requantize
from relay_like.passes.precision.integer_anchors import convert_anchors_to_integer
from relay_like.passes.precision.match_signedness import match_signedness
from relay_like.passes.precision.merge_integer_matmuls import merge_integer_matmuls
from relay_like.passes.precision.propagate_quantization import propagate_quantization
from relay_like.passes.precision.quantized_values import Arithmetic
from relay_like.passes.precision.reduce_float_precision import reduce_float_precision
from relay_like.passes.simplification.algebraic import simplify_graph
from relay_like.passes.simplification.common_subexpressions import eliminate_common_subexpressions
from relay_like.passes.simplification.fold_constants import fold_constants
from relay_like.passes.simplification.fold_pads import fold_pads
from relay_like.passes.simplification.nest_concats import nest_concats
from relay_like.passes.simplification.recognize_norms import recognize_norms
from relay_like.passes.simplification.split_group_norms import split_group_norms
from relay_like.passes.simplification.split_over_concats import split_over_concats
from relay_like.passes.simplification.trim_windows import trim_windows
from relay_like.passes.weights.fold_scales import fold_scales
from relay_like.passes.weights.merge_matmuls import merge_matmuls
from relay_like.passes.weights.packed_weights import keep_blocks_packed, share_tied_tables

# Each pass with its name on the command line, which must never change.
PASSES: tuple[tuple[str, Callable[..., Module]], ...] = (
    # These four run before quantized weights are constant-folded into floats.
    ("keep_blocks", keep_blocks_packed),
    ("keep_codes", propagate_quantization),
    ("match_signedness", match_signedness),
    ("integer_anchors", convert_anchors_to_integer),
    # Merge the iterations of unrolled loops, so that each weight is constant-folded once.
    ("eliminate_common", eliminate_common_subexpressions),
    ("fold_constants", fold_constants),
    ("simplify", simplify_graph),
    # The patterns that follow compare operands by identity.
    ("eliminate_common", eliminate_common_subexpressions),
    ("recognize_norms", recognize_norms),  # Before other passes reshape their operands.
    ("attention", normalize_attention),
    ("sink_reshapes", sink_reshapes),
    ("fold_requantize", fold_requantize),
    ("fold_pads", fold_pads),
    ("legalize", legalize_anchors),
    ("trim_windows", trim_windows),
    ("channels_last", propagate_channels_last),
    ("simplify", simplify_graph),
    ("split_group_norms", split_group_norms),
    ("split_over_concats", split_over_concats),
    ("sink_reshapes", sink_reshapes),  # Again, for transposes simplified to reshapes.
    ("fold_scales", fold_scales),
    ("fold_shuffles", fold_shuffles),
    ("merge_matmuls", merge_matmuls),  # After folding, so that each matmul has at most one bias.
    ("merge_integer_matmuls", merge_integer_matmuls),
    ("fuse_rotations", fuse_rotations),  # After the passes that move reshapes.
    ("nest_concats", nest_concats),
    # After every pass that modifies weights, so that they are rounded once.
    ("narrow_floats", reduce_float_precision),
    ("share_tables", share_tied_tables),
    ("simplify", simplify_graph),
    ("eliminate_common", eliminate_common_subexpressions),
)
_PASSES_WITH_ARITHMETIC = (match_signedness, convert_anchors_to_integer, reduce_float_precision)
_DEFAULT_ARITHMETIC = Arithmetic()
# The backend steps of `build` that can also be disabled by name.
BACKEND_PASSES = (
    "fuse",
    "write_in_place",
    "chain",
    "drop_transposes",
    *schedules.OPTIONAL_ALGORITHMS,
)
OPTIONAL_PASSES = (
    *dict.fromkeys(name for name, run_pass in PASSES if run_pass is not legalize_anchors),
    *BACKEND_PASSES,
)


def validate_pass_names(disabled_passes: str | Iterable[str]) -> frozenset[str]:
    """Return `disabled_passes` as a set. Raise `UserError` if a name is not an optional pass."""
    names = [disabled_passes] if isinstance(disabled_passes, str) else list(disabled_passes)
    for name in names:
        if name not in OPTIONAL_PASSES:
            suggestion = suggest_names(name, OPTIONAL_PASSES)
            hint = f"{suggestion} " if suggestion else ""
            raise UserError(
                f"{name!r} is not a pass that can be disabled: {hint}"
                f"the choices are {', '.join(OPTIONAL_PASSES)}"
            )
    return frozenset(names)


def steps(
    mod: Module, disabled_passes: Iterable[str] = (), arithmetic: Arithmetic = _DEFAULT_ARITHMETIC
) -> Iterator[tuple[str, Module]]:
    """Run the passes on `mod`, and yield each pass's name with the resulting module.

    The weights of `mod` must already be bound. Passes named in `disabled_passes` are skipped.
    """
    disabled = validate_pass_names(disabled_passes)
    has_bodies = len(list_functions(mod.main)) > 1
    mod = bind_body_constants(mod) if has_bodies else mod
    for name, run_pass in PASSES:
        if name not in disabled:
            if run_pass in _PASSES_WITH_ARITHMETIC:
                run_pass = partial(run_pass, arithmetic=arithmetic)
            mod = run_on_functions(mod, run_pass) if has_bodies else run_pass(mod)
            yield name, mod


def optimize_graph(
    mod: Module, disabled_passes: Iterable[str] = (), arithmetic: Arithmetic = _DEFAULT_ARITHMETIC
) -> Module:
    """Return `mod` after running every pass except `disabled_passes`."""
    for _, rewritten in steps(mod, disabled_passes, arithmetic):
        mod = rewritten
    return mod
