"""Emit LLVM IR for the dot-product instructions."""

from loopwright_runtime import UserError
from tir.codegen.ir_writer import IRWriter, Value, format_type, make_integer
from tir.instructions import DotProduct
from tir.target import Target

# By lane count: the intrinsics of vpmaddwd and vpmaddubsw.
_PAIRED_INTRINSICS = {
    4: ("sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    16: ("avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
}


def emit_dot_product(
    out: IRWriter, target: Target, instruction: DotProduct, a: Value, b: Value, accumulator: Value
) -> Value:
    """Emit `accumulator` plus the dot products of the packed groups `a` and `b`, per lane."""
    if not instruction.supports_target(target):
        raise UserError(
            f"CPU {target.cpu} has no {instruction.name} instruction: select a supported "
            "instruction with tir.instructions.dot_product"
        )
    width, lanes = accumulator.width, target.lanes
    if width > lanes:
        parts = [
            emit_dot_product(
                out, target, instruction, *(out.emit_shuffle(v, part) for v in (a, b, accumulator))
            )
            for part in (range(width // 2), range(width // 2, width))
        ]
        return out.emit_shuffle(parts[0], range(width), parts[1])
    if width == lanes:
        return _emit_full_width_dot(out, target, instruction, a, b, accumulator)
    padded_lanes = [*range(width), *["poison"] * (lanes - width)]
    wide = (
        out.emit_splat(v, lanes) if width == 1 else out.emit_shuffle(v, padded_lanes)
        for v in (a, b, accumulator)
    )
    result = _emit_full_width_dot(out, target, instruction, *wide)
    return out.extract_lanes(result, range(width))


def emit_bytewise_shift(out: IRWriter, packed: Value, count: int) -> Value:
    """Emit a left shift of each byte of `packed`, which is one instruction on Arm."""
    elements = _bitcast_elements(out, packed, "i8", 4)
    counts = out.emit_splat(make_integer(count, "i8"), elements.width)
    shifted = out.emit_binary("shl", elements, counts)
    return out.emit_value(packed.element, packed.width, f"bitcast {shifted} to {packed.type}")


def _bitcast_elements(out: IRWriter, packed: Value, element: str, group_size: int) -> Value:
    count = packed.width * group_size
    return out.emit_value(element, count, f"bitcast {packed} to {format_type(element, count)}")


def _emit_full_width_dot(
    out: IRWriter, target: Target, instruction: DotProduct, a: Value, b: Value, accumulator: Value
) -> Value:
    if instruction.name == "widen":
        return _emit_widening_dot(out, target, instruction, a, b, accumulator)
    if instruction.name in ("vpmaddwd", "vpmaddubsw"):
        return _emit_paired_dot(out, instruction, a, b, accumulator)
    bits = 8 * target.vector_bytes
    name = {
        "vpdpbusd": f"llvm.x86.avx512.vpdpbusd.{bits}",
        "vdpbf16ps": f"llvm.x86.avx512bf16.dpbf16ps.{bits}",
        "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
    }.get(instruction.name, f"llvm.aarch64.neon.{instruction.name}.v4i32.v16i8")
    element = "bfloat" if instruction.group_size == 2 else "i8"
    left, right = (
        _bitcast_elements(out, packed, element, instruction.group_size) for packed in (a, b)
    )
    if target.broadcast == "lane":  # only the last operand can be a lane, and `a` is broadcast
        left, right = right, left
    return out.emit_call(accumulator.element, accumulator.width, name, accumulator, left, right)


def _emit_paired_dot(
    out: IRWriter, instruction: DotProduct, a: Value, b: Value, accumulator: Value
) -> Value:
    """Emit a dot product with the x86 instructions that add adjacent pairs of products."""
    width = accumulator.width
    word_intrinsic, byte_intrinsic = (f"llvm.x86.{x}" for x in _PAIRED_INTRINSICS[width])
    if instruction.name == "vpmaddwd":
        left, right = (_bitcast_elements(out, packed, "i16", 2) for packed in (a, b))
    else:
        operands = (_bitcast_elements(out, packed, "i8", 4) for packed in (a, b))
        left = out.emit_call("i16", 2 * width, byte_intrinsic, *operands)
        right = out.emit_splat(make_integer(1, "i16"), 2 * width)
    if not instruction.is_narrow:
        products = out.emit_call("i32", width, word_intrinsic, left, right)
        return out.emit_binary("add", accumulator, products)
    halves = out.emit_binary("add", _bitcast_elements(out, accumulator, "i16", 2), left)
    return out.emit_value("i32", width, f"bitcast {halves} to {accumulator.type}")


def _emit_widening_dot(
    out: IRWriter, target: Target, instruction: DotProduct, a: Value, b: Value, accumulator: Value
) -> Value:
    """Emit a dot product of even bytes, then odd bytes, widened to 16 bits to avoid overflow."""
    byte_shift = out.emit_splat(make_integer(8, "i16"), 2 * accumulator.width)

    def extract_bytes(packed: Value, dtype: str, odd: bool) -> Value:
        pairs = _bitcast_elements(out, packed, "i16", 2)
        high = pairs if odd else out.emit_binary("shl", pairs, byte_shift)
        return out.emit_binary("ashr" if dtype == "int8" else "lshr", high, byte_shift)

    for odd in (False, True):
        left, right = extract_bytes(a, instruction.a, odd), extract_bytes(b, instruction.b, odd)
        accumulator = out.emit_binary(
            "add", accumulator, _emit_pairwise_multiply_add(out, target, left, right)
        )
    return accumulator


def _emit_pairwise_multiply_add(out: IRWriter, target: Target, a: Value, b: Value) -> Value:
    width = a.width // 2
    if target.architecture == "aarch64":
        return out.emit_call(
            "i32", width, "llvm.aarch64.neon.saddlp.v4i32.v8i16", out.emit_binary("mul", a, b)
        )
    products = out.emit_binary(
        "mul", out.emit_conversion("sext", a, "i32"), out.emit_conversion("sext", b, "i32")
    )
    even, odd = (out.emit_shuffle(products, range(start, a.width, 2)) for start in (0, 1))
    return out.emit_binary("add", even, odd)  # which LLVM selects as pmaddwd
