"""Instructions that multiply two rows by two columns, as tensor intrinsics."""

from collections.abc import Mapping

from tir.instructions import INSTRUCTIONS, PACKED_DTYPE, DotProduct
from tir.intrinsic import Intrinsic
from tir.ir import stage
from tir.ir.kinds import Op
from tir.target import Target

MATRIX_SIZE = 2  # rows, columns, and packed groups along the reduction

_BODY = """
  %a.vector = load {operand}, ptr %a, align 4
  %b.vector = load {operand}, ptr %b, align 4
  %old = load {result}, ptr %c, align 4
  %new = call {result} @{function}({result} %old, {operand} %a.vector, {operand} %b.vector)
  store {result} %new, ptr %c, align 4"""


def _declare_instruction(
    name: str, dot_name: str, feature: str, function: str, operand: str, result: str
) -> tuple[DotProduct, Intrinsic]:
    """Return the dot product `dot_name`, and the intrinsic that computes eight of them."""
    dot = next(x for x in INSTRUCTIONS if x.name == dot_name)
    shape = (MATRIX_SIZE, MATRIX_SIZE)
    a, b = (stage.placeholder(x, shape, PACKED_DTYPE) for x in "ab")
    group, part = stage.axis("group", MATRIX_SIZE), stage.axis("part", dot.group_size)
    definition = stage.compute(
        "c",
        shape,
        lambda i, j: stage.reduce(Op.ADD, dot.term(a[i, group], b[j, group], part), group, part),
    )
    body = _BODY.format(function=f"llvm.aarch64.neon.{function}", operand=operand, result=result)
    return dot, Intrinsic(name, definition, body, required_feature=feature)


MATRIX_INSTRUCTIONS: Mapping[DotProduct, Intrinsic] = dict(
    [
        _declare_instruction("smmla", "sdot", "i8mm", "smmla", "<16 x i8>", "<4 x i32>"),
        _declare_instruction("bfmmla", "bfdot", "bf16", "bfmmla", "<8 x bfloat>", "<4 x float>"),
    ]
)


def find_matrix_instruction(target: Target, dot: DotProduct | None) -> Intrinsic | None:
    """Return the instruction of `target` that has the operand types of `dot`, or None."""
    instruction = MATRIX_INSTRUCTIONS.get(dot) if dot else None
    return instruction if instruction and instruction.required_feature in target.features else None
