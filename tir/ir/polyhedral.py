"""Translate index expressions to isl's integer sets, and prove reads in bounds.

A non-affine subexpression becomes an unknown within its bounds, so every result is conservative.
"""

from collections.abc import Sequence
from typing import Any

import islpy as isl

from tir.ir import index, scalar, sizes
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op

MAX_OPERATIONS = 2_000_000


class Formula:
    """A translator of expressions to isl's syntax, which records the unknowns it declares.

    With `fixes_sizes`, every run-time size takes its typical value. Otherwise it is an unknown.
    """

    def __init__(self, prefix: str, fixes_sizes: bool = False) -> None:
        self.prefix, self.fixes_sizes = prefix, fixes_sizes
        self.names: dict[Expr, str] = {}

    def declare_variable(self, expr: Expr) -> str:
        """Return the name of the isl unknown for `expr`, declaring it on first use."""
        return self.names.setdefault(expr, f"{self.prefix}{len(self.names)}")

    def format_term(self, expr: Expr) -> str:
        """Format the index `expr` as a quasi-affine isl expression."""
        if expr.is_const:
            return f"({expr.value})"
        if self.fixes_sizes and expr.is_symbolic:
            if (size := index.to_size(expr)) is not None:
                return f"({sizes.get_typical(size)})"
            if expr.op is Op.MUL and expr.args[1].op is Op.SIZE:
                return (
                    f"({sizes.get_typical(expr.args[1].size)} * {self.format_term(expr.args[0])})"
                )
            if expr.op in (Op.QUOTIENT, Op.REMAINDER):
                dividend = self.format_term(expr.args[0])
                divisor = sizes.get_typical(index.get_divisor(expr)) or 1
                is_quotient = expr.op is Op.QUOTIENT
                return (
                    f"floor({dividend} / {divisor})"
                    if is_quotient
                    else f"({dividend} mod {divisor})"
                )
        if expr.op is Op.LINEAR:
            parts, offset = index.get_terms(expr)
            scaled = "".join(
                f" + {scale} * {self.format_term(atom)}" for atom, scale in parts.items()
            )
            return f"({offset}{scaled})".replace("+ -", "- ")
        if expr.op is Op.FLOORDIV:
            return f"floor({self.format_term(expr.args[0])} / {expr.divisor})"
        if expr.op is Op.MOD:
            return f"({self.format_term(expr.args[0])} mod {expr.divisor})"
        if expr.op in (Op.MIN, Op.MAX):
            return (
                f"({expr.op}({self.format_term(expr.args[0])}, {self.format_term(expr.args[1])}))"
            )
        return self.declare_variable(expr)

    def format_condition(self, condition: Expr, expected: bool) -> str:
        """Format an isl constraint that over-approximates `condition == expected`."""
        op, args = condition.op, condition.args
        if op is Op.CONST:
            return "true" if condition.value == expected else "false"
        if op is Op.NOT:
            return self.format_condition(args[0], not expected)
        if op in (Op.AND, Op.OR):
            connective = " and " if (op is Op.AND) == expected else " or "
            return f"({connective.join(self.format_condition(arg, expected) for arg in args)})"
        if op in (Op.LT, Op.EQ) and args[0].dtype == INDEX:
            relation = {Op.LT: (">=", "<"), Op.EQ: ("!=", "=")}[op][expected]
            return f"{self.format_term(args[0])} {relation} {self.format_term(args[1])}"
        return "true"

    def format_bounds(self) -> list[str]:
        """Format the range constraint of each declared unknown."""
        return [
            f"{expr.lo} <= {name} <= {self._get_upper_bound(expr)}"
            for expr, name in self.names.items()
        ]

    def _get_upper_bound(self, expr: Expr) -> int:
        if self.fixes_sizes and expr.op in (Op.VAR, Op.AXIS, Op.CHECKED, Op.CLAMPED):
            return sizes.get_typical(expr.extent) - 1
        return sizes.get_max(expr.extent) - 1 if expr.op is Op.CHECKED else expr.hi


def find_solution(formulas: Sequence[Formula], constraints: Sequence[str]) -> dict[str, int] | None:
    """Return values of the unknowns of `formulas` that satisfy `constraints`, or None.

    The result is an empty dict if isl exceeds MAX_OPERATIONS.
    """
    names = [name for formula in formulas for name in formula.names.values()]
    all_constraints = [
        *constraints,
        *(bound for formula in formulas for bound in formula.format_bounds()),
    ]
    context: Any = isl.Context()
    context.set_max_operations(MAX_OPERATIONS)
    try:
        solutions = isl.Set(
            f"{{ [{', '.join(names)}] : {' and '.join(all_constraints)} }}", context
        )
        if solutions.is_empty():
            return None
        solution = solutions.lexmin().sample_point()
        values = [solution.get_coordinate_val(isl.dim_type.set, i) for i in range(len(names))]
        return {name: value.to_python() for name, value in zip(names, values, strict=True)}
    except isl.Error:
        return {}


def format_solution(formula: Formula, solution: dict[str, int]) -> str:
    """Format the values that `solution` assigns to the variables of `formula`."""
    variables = [
        (expr, name) for expr, name in formula.names.items() if not expr.args and name in solution
    ]
    return (
        ", ".join(f"{expr}={solution[name]}" for expr, name in variables) or "an unknown iteration"
    )


def _compute_use_condition(body: Expr, target: Expr) -> Expr:
    """Return the condition under which the value of `target` can affect `body`."""
    use_conditions = {body: scalar.TRUE}
    for expr in reversed(list(iterate_nodes([body]))):
        for arg_index, arg in enumerate(expr.args):
            condition = use_conditions[expr]
            if expr.op is Op.WHERE and arg_index:
                condition &= expr.args[0] if arg_index == 1 else ~expr.args[0]
            elif expr.op is Op.CHOOSE and arg_index:
                condition &= index.equal(expr.args[0], arg_index - 1)
            use_conditions[arg] = use_conditions.get(arg, scalar.FALSE) | condition
    return use_conditions[target]


def find_out_of_bounds_read(body: Expr, read: Expr, in_bounds: Expr) -> str | None:
    """Return variable values, as text, at which `body` uses `read` and `in_bounds` is false."""
    formula = Formula("x", fixes_sizes=True)
    is_used = formula.format_condition(_compute_use_condition(body, read), True)
    is_out_of_bounds = formula.format_condition(in_bounds, False)
    solution = find_solution([formula], [is_used, is_out_of_bounds])
    is_undecided = not solution and bool(formula.names)  # lowering guards unproven accesses
    return None if solution is None or is_undecided else format_solution(formula, solution)
