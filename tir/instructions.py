"""Dot-product instructions: their semantics and the targets that support them.

Each instruction multiplies two 32-bit packed groups elementwise and adds the products to one
accumulator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from tir.intrinsic import Intrinsic
from tir.ir import dtypes, scalar, stage
from tir.ir.dtypes import BFLOAT16
from tir.ir.expr import Expr, make_node
from tir.ir.index import Index, to_index
from tir.ir.kinds import Op
from tir.target import Target

PACKED_DTYPE = "uint32"
INT7 = "int7"  # as an operand type: bytes whose magnitude must not exceed MAX_INT7_MAGNITUDE
MAX_INT7_MAGNITUDE = 64
HALF_OFFSET_BITS = 7  # `add_half_offsets` counts in units of the zero point of a uint8


def _get_unsigned_dtype(dtype: str) -> str:
    return f"uint{8 * dtypes.get_itemsize(dtype)}"


def _get_storage_dtype(dtype: str) -> str:
    return "int8" if dtype == INT7 else dtype


def pack_elements(elements: Sequence[Expr]) -> Expr:
    """Pack `elements` into a 32-bit group, with the first element in the lowest bits."""
    dtype = elements[0].dtype
    widened = (
        scalar.cast(scalar.bitcast(element, _get_unsigned_dtype(dtype)), PACKED_DTYPE)
        for element in elements
    )
    bit_width = 8 * dtypes.get_itemsize(dtype)
    return reduce(
        or_, (scalar.apply(Op.SHL, element, n * bit_width) for n, element in enumerate(widened))
    )


def extract_element(packed: Expr, position: Index, dtype: str) -> Expr:
    """Return the element of type `dtype` at index `position` of the group `packed`."""
    dtype = _get_storage_dtype(dtype)
    shift = scalar.cast(to_index(position) * (8 * dtypes.get_itemsize(dtype)), PACKED_DTYPE)
    return scalar.bitcast(
        scalar.cast(scalar.apply(Op.SHR, packed, shift), _get_unsigned_dtype(dtype)), dtype
    )


@dataclass(frozen=True)
class DotProduct(Intrinsic):
    """An instruction that adds `term(a, b, i)` to each lane for i in range(`group_size`).

    If `is_bounded`, using it promises that the first two products of a group add up to an int16,
    and so do the last two, and so does each of these halves over the whole sum, including
    `add_half_offsets`. The variant with `is_narrow` accumulates the halves in int16.
    """

    name: str
    a: str
    b: str
    accumulator_dtype: str
    required_feature: str | None = None  # a CPU feature
    vector_bytes: int | None = None
    cost: float = 1  # in multiply-add slots
    scratch_registers: int = 0
    is_bounded: bool = False
    is_narrow: bool = False

    @property
    def group_size(self) -> int:
        return dtypes.get_itemsize(PACKED_DTYPE) // dtypes.get_itemsize(_get_storage_dtype(self.b))

    @cached_property
    def definition(self) -> stage.Stage:  # type: ignore[override]
        """The sum over one group. Its operands and its result are scalars, one in each lane."""
        a, b = (stage.placeholder(name, (), PACKED_DTYPE)[()] for name in "ab")
        position = stage.axis("position", self.group_size)
        term = self.term(a, b, position)
        return stage.compute("sum", (), lambda: stage.reduce(Op.ADD, term, position))

    def term(self, a: Expr, b: Expr, position: Index) -> Expr:
        """Return the product of the elements at index `position` of the groups `a` and `b`."""
        left, right = extract_element(a, position, self.a), extract_element(b, position, self.b)
        return scalar.cast(left, self.accumulator_dtype) * scalar.cast(
            right, self.accumulator_dtype
        )

    def supports_target(self, target: Target) -> bool:
        has_feature = self.required_feature in (None, *target.features)
        return has_feature and self.vector_bytes in (None, target.vector_bytes)


_X86_WIDTHS = (("avx512bw", 64), ("avx2", 32), ("ssse3", 16))
INSTRUCTIONS = (
    DotProduct("vpdpbusd", "uint8", "int8", "int32", "avx512vnni", 64),
    DotProduct("vpdpbusd", "uint8", "int8", "int32", "avxvnni", 32),
    DotProduct("vdpbf16ps", BFLOAT16, BFLOAT16, "float32", "avx512bf16", 64),
    DotProduct("sdot", "int8", "int8", "int32", "dotprod"),
    DotProduct("udot", "uint8", "uint8", "int32", "dotprod"),
    # For any CPU: exact 16-bit products, summed in pairs.
    DotProduct("widen", "uint8", "int8", "int32", cost=4, scratch_registers=4),
    DotProduct("widen", "int8", "int8", "int32", cost=4, scratch_registers=4),
    *(DotProduct("vpmaddwd", "int16", "int16", "int32", *x, 1, 1) for x in _X86_WIDTHS),
    *(DotProduct("vpmaddubsw", "uint8", "int8", "int32", *x, 1, 1, True) for x in _X86_WIDTHS),
    # A pair of products is at most 2 * 255 * 64 in magnitude, so it does not saturate.
    *(DotProduct("vpmaddubsw", "uint8", INT7, "int32", *x, 2, 2) for x in _X86_WIDTHS),
    DotProduct("bfdot", BFLOAT16, BFLOAT16, "float32", "bf16"),
)


def dot_product(
    target: Target, a: str, b: str, accumulator_dtype: str | None, is_bounded: bool = False
) -> DotProduct | None:
    """Return `target`'s fastest instruction for operand dtypes `a` and `b`, or None.

    With `is_bounded`, the instruction requires the promise that `DotProduct` describes.
    """
    supported = (
        x for x in INSTRUCTIONS if x.supports_target(target) and x.is_bounded == is_bounded
    )
    return next(
        (
            instruction
            for instruction in supported
            if (instruction.a, instruction.b, instruction.accumulator_dtype)
            == (a, b, accumulator_dtype)
        ),
        None,
    )


def get_activation_dtype(target: Target) -> str:
    """Return the 8-bit activation dtype with the fastest int8-weight multiply on `target`."""
    signed = dot_product(target, "int8", "int8", "int32")
    return "int8" if signed is not None and signed.required_feature else "uint8"


def has_fast_multiply(target: Target, dtype: str) -> bool:
    """Return whether `target` multiplies the 16-bit float `dtype` faster than float32."""
    if dtype == "float16":
        return "fullfp16" in target.features
    return dot_product(target, dtype, dtype, "float32") is not None


def make_dot(instruction: DotProduct, operands: tuple[Expr, ...]) -> Expr:
    """Return a DOT node of `instruction`. `operands` is (a, b) or (a, b, accumulator)."""
    return make_node(Op.DOT, operands, instruction.accumulator_dtype, instruction)


def get_instruction(dot: Expr) -> DotProduct:
    """Return the instruction of the DOT node `dot`."""
    instruction: DotProduct = dot.get_payload(Op.DOT)
    return instruction


def add_half_offsets(total: Expr, offsets: Expr) -> Expr:
    """Return the int32 `total` plus 128 times each of the two int16 elements of `offsets`.

    If `total` is a sum of a bounded instruction, they cancel the zero point in each of its halves.
    """
    low, high = (scalar.cast(extract_element(offsets, n, "int16"), "int32") for n in (0, 1))
    return total + (low + high) * (1 << HALF_OFFSET_BITS)
