"""User-defined operators, specified by their `tir` stages."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tir
from loopwright_runtime import UserError
from relay_like.ir.expr import Expr, Op, TensorType, check_operands
from schedules import Scheduler
from tir.analysis.specialization import substitute_tensors


@dataclass(frozen=True)
class Custom(Op):
    """Computes `stage`, whose placeholders `inputs` represent the operands."""

    label: str = field(repr=False)
    inputs: tuple[tir.Tensor, ...] = field(repr=False)
    stage: tir.Stage = field(repr=False)
    schedule: Scheduler | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.label

    def infer_type(self, *args: TensorType) -> TensorType:
        for x, arg in zip(self.inputs, args, strict=True):
            message = f"an operand has type {arg}, but the stages were defined for {x!r}"
            self.check_condition(arg.dtype == x.dtype, message)
            self.check_equal_extents(arg.shape, x.shape, message)
        return TensorType(self.stage.shape, self.stage.dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        return substitute_tensors(self.stage, dict(zip(self.inputs, args, strict=True)))


def custom(
    name: str, define: Callable[..., tir.Stage], *args: Expr, schedule: Scheduler | None = None
) -> Expr:
    """Apply the user-defined operator `name` to `args`.

    `define` is called once, here. It takes one tensor per operand and returns a stage. `schedule`
    takes the unoptimized schedule and the target, and returns a schedule. By default, the generic
    schedule is used.
    """
    check_operands(name, args)
    inputs = tuple(tir.placeholder(f"x{k}", arg.shape, arg.dtype) for k, arg in enumerate(args))
    stage = define(*inputs)
    if not isinstance(stage, tir.Stage):
        raise UserError(f"{name}: `define` must return one tir stage, got {type(stage).__name__}")
    return Custom(name, inputs, stage, schedule)(*args)
