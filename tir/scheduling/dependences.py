"""Dependence analysis with isl: which loop orders preserve the result of an update."""

from collections.abc import Iterator, Sequence

from tir.ir.expr import Expr
from tir.ir.polyhedral import Formula, find_solution, format_solution
from tir.ir.stage import Stage, Update, find_reads, get_tensor


def _format_order_at_level(first: Sequence[str], second: Sequence[str], level: int) -> str:
    """Format the constraint that `first` equals `second` before `level` and is less at `level`."""
    equalities = map("{} = {}".format, first[:level], second[:level], strict=True)
    return f"({' and '.join([*equalities, f'{first[level]} < {second[level]}'])})"


def _format_lexicographic_order(first: Sequence[str], second: Sequence[str]) -> str:
    """Format the constraint that the iteration `first` precedes `second`."""
    cases = (_format_order_at_level(first, second, level) for level in range(len(first)))
    return f"({' or '.join(cases) or 'false'})"


def _format_congruences(stage: Stage, source: Formula, sink: Formula) -> Iterator[str]:
    """Yield that a non-affine index is equal in two iterations that agree on its variables.

    That does not hold for an index that is read from `stage`, which changes.
    """
    for expr, name in source.names.items():
        is_shared = expr in sink.names and expr not in expr.free_variables
        if is_shared and all(get_tensor(read) is not stage for read in find_reads([expr])):
            variables = (x for x in source.names if x in expr.free_variables)
            differences = [f"{source.names[x]} != {sink.names[x]}" for x in variables]
            yield f"({' or '.join([*differences, f'{name} = {sink.names[expr]}'])})"


def find_violated_dependence(
    stage: Stage, update: Update, loops: Sequence[Expr], concurrent_levels: Sequence[int]
) -> str | None:
    """Describe a dependence of `update` that `loops` violates, or return None if there is none.

    `loops` gives each loop variable in terms of the axes, outermost first. `concurrent_levels` has
    the indices of the loops whose iterations run concurrently.
    """
    loads = [expr.args for expr in find_reads(update.expressions) if get_tensor(expr) is stage]
    written = update.indices
    pairs = [
        (written, written),
        *((written, access) for access in loads),
        *((access, written) for access in loads),
    ]
    for source_access, sink_access in dict.fromkeys(pairs):
        source, sink = Formula("x"), Formula("y")
        ordered = _format_lexicographic_order(
            *(
                [formula.declare_variable(axis) for axis in update.axes]
                for formula in (source, sink)
            )
        )
        same_element = map(
            "{} = {}".format,
            map(source.format_term, source_access),
            map(sink.format_term, sink_access),
            strict=True,
        )
        source_iteration, sink_iteration = (
            [formula.format_term(loop) for loop in loops] for formula in (source, sink)
        )
        violations = [
            _format_lexicographic_order(sink_iteration, source_iteration),
            *(
                _format_order_at_level(source_iteration, sink_iteration, level)
                for level in concurrent_levels
            ),
        ]
        constraints = [ordered, *same_element, f"({' or '.join(violations)})"]
        constraints += _format_congruences(stage, source, sink)
        solution = find_solution([source, sink], constraints)
        if solution is not None:
            first, second = (
                f"{stage.name}[{', '.join(map(repr, access))}]"
                for access in (source_access, sink_access)
            )
            return (
                f"{first} at {format_solution(source, solution)} must come before "
                f"{second} at {format_solution(sink, solution)}"
            )
    return None
