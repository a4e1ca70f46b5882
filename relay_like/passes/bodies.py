"""Apply graph passes inside the bodies of branches and loops."""

from collections.abc import Callable, Container
from dataclasses import replace

from relay_like.ir.expr import Call, Expr, Function, Module, substitute_nodes
from relay_like.ops.control.bodies import ControlOp
from relay_like.passes.rewrite import RewriteContext, rewrite_graph


def run_on_functions(mod: Module, run_pass: Callable[[Module], Module]) -> Module:
    """Return `mod` with `run_pass` applied to each body at any depth, and to the main function."""

    def rewrite_bodies(call: Call, context: RewriteContext) -> Expr | None:
        bodies = [run_on_functions(Module(body), run_pass).main for body in call.op.bodies]
        return Call(call.op.with_bodies(bodies), call.args, call.sources) if bodies else None

    return rewrite_graph(run_pass(mod), rewrite_bodies)


def replace_calls(
    mod: Module, originals: Container[Expr], rebuild: Callable[[Call, Call], Expr]
) -> Module:
    """Replace each of `originals`, at any depth of `mod`, with `rebuild(original, call)`.

    `call` is the original with the earlier replacements made in its operands.
    """

    def replace_call(call: Call, context: RewriteContext) -> Expr | None:
        if isinstance(context.original, Call) and context.original in originals:
            return rebuild(context.original, call)
        bodies = [replace_calls(Module(x), originals, rebuild).main for x in call.op.bodies]
        return Call(call.op.with_bodies(bodies), call.args, call.sources) if bodies else None

    return rewrite_graph(mod, replace_call)


def bind_body_constants(mod: Module) -> Module:
    """Return `mod` with each constant that a body captures moved into the body.

    Weights are then folded and packed as they are outside a body.
    """

    def bind_constants(call: Call, context: RewriteContext) -> Expr | None:
        op = call.op
        if not isinstance(op, ControlOp):
            return None
        first_captured = len(call.args) - op.captured_count
        captured = call.args[first_captured:]

        def bind_body(body: Function) -> Function:
            own_count = len(body.params) - op.captured_count
            pairs = list(zip(body.params[own_count:], captured, strict=True))
            constants: dict[Expr, Expr] = {param: x for param, x in pairs if x.is_constant}
            params = (param for param in body.params if param not in constants)
            bound = Module(body).with_roots(substitute_nodes(body.roots, constants), params)
            return bind_body_constants(bound).main

        remaining = tuple(x for x in captured if not x.is_constant)
        bound_op = replace(
            op, functions=tuple(map(bind_body, op.functions)), captured_count=len(remaining)
        )
        return Call(bound_op, call.args[:first_captured] + remaining, call.sources)

    return rewrite_graph(mod, bind_constants)
