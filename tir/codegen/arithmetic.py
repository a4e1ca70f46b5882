"""Emit LLVM IR for scalar operations on operands of equal width, without fast-math flags."""

from collections.abc import Sequence

from tir.codegen.ir_writer import IRWriter, Value, format_literal, get_element_type, make_integer
from tir.ir import dtypes
from tir.ir.dtypes import BOOL, FLOATS, INDEX, SIGNED
from tir.ir.expr import Expr
from tir.ir.kinds import Op
from tir.target import Target

_FLOAT_OPCODES = {
    Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv",
    Op.EQ: "fcmp oeq", Op.NE: "fcmp une", Op.LT: "fcmp olt", Op.LE: "fcmp ole",
}  # fmt: skip
_FLOAT_INTRINSICS = {
    Op.ABS: "fabs", Op.FMA: "fma", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.CEIL: "ceil",
    Op.ROUND: "rint",
}  # fmt: skip
_INTEGER_OPCODES = {
    Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor",
    Op.EQ: "icmp eq", Op.NE: "icmp ne", Op.LT: "icmp {}lt", Op.LE: "icmp {}le",
}  # fmt: skip


def emit_operation(out: IRWriter, target: Target, expr: Expr, args: Sequence[Value]) -> Value:
    """Emit the scalar operation of `expr` on the already emitted operands `args`."""
    source = expr.args[0].dtype
    if expr.op is Op.CAST:
        return _emit_cast(out, target, args[0], source, expr.dtype)
    if expr.op is Op.BITCAST:
        return out.emit_conversion("bitcast", args[0], get_element_type(expr.dtype))
    if source not in FLOATS:
        return _emit_integer_operation(out, expr.op, source, args)
    if expr.op in _FLOAT_OPCODES:
        return out.emit_binary(_FLOAT_OPCODES[expr.op], *args)
    if expr.op in _FLOAT_INTRINSICS:
        return out.emit_intrinsic(_FLOAT_INTRINSICS[expr.op], *args)
    if expr.op is Op.NEG:
        return out.emit_value(args[0].element, args[0].width, f"fneg {args[0]}")
    if expr.op in (Op.MIN, Op.MAX):
        is_not_nan = [arg.is_const and arg.value == arg.value for arg in expr.args]
        a, b = args[::-1] if is_not_nan[1] else args
        return _emit_min_max(out, target, expr.op, a, b, any(is_not_nan))
    name = "fmod" if expr.op is Op.REM else expr.op
    return _emit_scalarized_call(out, name + ("f" if source == "float32" else ""), args)


def _emit_min_max(
    out: IRWriter, target: Target, op: Op, a: Value, b: Value, a_is_not_nan: bool
) -> Value:
    """Emit a min or max that propagates NaN.

    Arm has such an instruction. The x86 instruction returns `b` if either operand is NaN, so `a`
    needs a separate test unless `a_is_not_nan`.
    """
    if target.architecture == "aarch64":
        return out.emit_intrinsic(f"{op}imum", a, b)
    selected = out.emit_select(
        out.emit_binary("fcmp ogt" if op is Op.MAX else "fcmp olt", a, b), a, b
    )
    return (
        selected
        if a_is_not_nan
        else out.emit_select(out.emit_binary("fcmp uno", a, a), a, selected)
    )


def _emit_scalarized_call(out: IRWriter, function: str, args: Sequence[Value]) -> Value:
    """Call the scalar libm `function` once for each lane of `args`."""
    element, width = args[0].element, args[0].width
    if width == 1:
        return out.emit_call(element, 1, function, *args)
    # The calls are outlined, which keeps an unrolled loop body small.
    name = f"@{function}.{args[0].suffix}"
    if name not in out.globals:
        body = IRWriter(out.globals)
        parameters = [arg._replace(name=f"%x{n}") for n, arg in enumerate(args)]
        result = Value(element, width, "poison")
        for lane in range(width):
            item = body.emit_call(
                element, 1, function, *(body.extract_lane(x, lane) for x in parameters)
            )
            result = body.emit_value(element, width, f"insertelement {result}, {item}, i32 {lane}")
        body.emit_instruction(f"ret {result}")
        out.globals[name] = body.format_function(
            f"define internal {result.type} {name}({', '.join(map(str, parameters))}) noinline"
        )
    return out.emit_value(
        element, width, f"call {args[0].type} {name}({', '.join(map(str, args))})"
    )


def _emit_integer_operation(out: IRWriter, op: Op, dtype: str, args: Sequence[Value]) -> Value:
    a, sign = args[0], "s" if dtype in SIGNED or dtype == INDEX else "u"

    def emit_constant(value: int) -> Value:
        return out.emit_splat(make_integer(value, a.element), a.width)

    if op in _INTEGER_OPCODES:
        return out.emit_binary(_INTEGER_OPCODES[op].format(sign), *args)
    if op in (Op.MIN, Op.MAX):
        return out.emit_intrinsic(sign + op, *args)
    if op is Op.NOT:
        return out.emit_binary("xor", a, emit_constant(-1))
    if op is Op.NEG:
        return out.emit_binary("sub", emit_constant(0), a)
    if op is Op.ABS:
        return out.emit_intrinsic("abs", a, "i1 false") if sign == "s" else a
    b = args[1]
    if op in (Op.SHL, Op.SHR):
        bits = 8 * dtypes.get_itemsize(dtype)
        if op is Op.SHR and sign == "s":
            return out.emit_binary(
                "ashr", a, out.emit_intrinsic("umin", b, emit_constant(bits - 1))
            )
        shifted = out.emit_binary("shl" if op is Op.SHL else "lshr", a, b)
        return out.emit_select(
            out.emit_binary("icmp ult", b, emit_constant(bits)), shifted, emit_constant(0)
        )
    # x86 traps on a divisor of 0, and on the minimum integer divided by -1.
    zero = out.emit_binary("icmp eq", b, emit_constant(0))
    minus_one = out.emit_binary("icmp eq", b, emit_constant(-1)) if sign == "s" else zero
    result = out.emit_binary(
        sign + op, a, out.emit_select(out.emit_binary("or", zero, minus_one), emit_constant(1), b)
    )
    if op is Op.REM:
        return result
    return out.emit_select(
        zero,
        emit_constant(0),
        out.emit_select(minus_one, out.emit_binary("sub", emit_constant(0), a), result),
    )


def _emit_saturating_cast(out: IRWriter, target: Target, value: Value, dtype: str) -> Value:
    """Convert `value` to a small integer `dtype`. LLVM's saturating cast is scalar on x86."""
    lowest, highest, zero = (
        out.emit_splat(Value("float", 1, format_literal(limit, "float32")), value.width)
        for limit in (*dtypes.get_limits(dtype), 0)
    )
    if dtype in SIGNED:
        value = out.emit_select(out.emit_binary("fcmp uno", value, value), zero, value)
    clamped = _emit_min_max(
        out, target, Op.MIN, _emit_min_max(out, target, Op.MAX, value, lowest, True), highest, True
    )
    return out.emit_conversion(
        "trunc", out.emit_conversion("fptosi", clamped, "i32"), get_element_type(dtype)
    )


def _emit_32_bit_cast(out: IRWriter, value: Value, source: str, dtype: str) -> Value:
    """Convert the float `value` to a 32-bit integer `dtype`, saturating, by vector instructions."""
    minimum, maximum = map(int, dtypes.get_limits(dtype))
    lowest, limit = (
        out.emit_splat(Value(value.element, 1, format_literal(bound, source)), value.width)
        for bound in (minimum, maximum + 1)
    )
    highest, zero = (
        out.emit_splat(Value("i32", 1, format_literal(x, dtype)), value.width) for x in (maximum, 0)
    )
    clamped = out.emit_select(out.emit_binary("fcmp ogt", value, lowest), value, lowest)
    opcode = "fptosi" if dtype in SIGNED else "fptoui"
    converted = out.emit_conversion(opcode, clamped, "i32")  # Poison from `limit` on.
    result = out.emit_select(out.emit_binary("fcmp oge", value, limit), highest, converted)
    return out.emit_select(out.emit_binary("fcmp uno", value, value), zero, result)


def _emit_cast(out: IRWriter, target: Target, value: Value, source: str, dtype: str) -> Value:
    element, signed = get_element_type(dtype), source in SIGNED or source == INDEX
    if dtype == BOOL:
        zero = out.emit_splat(Value(value.element, 1, format_literal(0, source)), value.width)
        return out.emit_binary("fcmp une" if source in FLOATS else "icmp ne", value, zero)
    is_narrowing = dtypes.get_itemsize(dtype) < dtypes.get_itemsize(source)
    if source in FLOATS and dtype in FLOATS:
        return out.emit_conversion("fptrunc" if is_narrowing else "fpext", value, element)
    if source == "float32" and is_narrowing and target.architecture == "x86_64":
        return _emit_saturating_cast(out, target, value, dtype)
    if source in ("float32", "float64") and element == "i32" and target.architecture == "x86_64":
        return _emit_32_bit_cast(out, value, source, dtype)
    if source in FLOATS:
        suffix = Value(element, value.width, "").suffix
        name = f"llvm.fpto{'s' if dtype in SIGNED else 'u'}i.sat.{suffix}.{value.suffix}"
        return out.emit_call(element, value.width, name, value)
    if dtype in FLOATS:
        return out.emit_conversion("sitofp" if signed else "uitofp", value, element)
    return out.emit_conversion(
        "trunc" if is_narrowing else "sext" if signed else "zext", value, element
    )
