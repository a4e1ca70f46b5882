"""Emit LLVM IR for expressions, reusing each value in the blocks that it dominates."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

from tir.codegen.arithmetic import emit_operation
from tir.codegen.context import EmitterContext
from tir.codegen.intrinsics import emit_bytewise_shift, emit_dot_product
from tir.codegen.ir_writer import (
    IRWriter,
    Value,
    format_literal,
    get_element_type,
    make_integer,
    make_vector,
)
from tir.codegen.memory import MemoryEmitter
from tir.codegen.sizes import SizeEmitter
from tir.codegen.store_groups import find_lane_variable
from tir.instructions import get_instruction
from tir.ir import index, scalar
from tir.ir.dtypes import INDEX
from tir.ir.expr import Expr, iterate_nodes
from tir.ir.kinds import Op
from tir.ir.sizes import get_min
from tir.ir.stage import get_reduction_identity
from tir.loop_ir.stmt import Buffer, Stmt, Store, get_buffer
from tir.lowering.transforms.vectorize import get_lane_stride, get_vector_width
from tir.target import Target

_MIN_INTERLEAVED_OPERATIONS = 12
_INT32_RANGE = range(-(2**31), 2**31)
_ARITHMETIC_OPS = frozenset((*scalar.OPS, Op.WHERE, Op.CAST, Op.BITCAST))


class ExpressionEmitter(EmitterContext):
    def __init__(self, out: IRWriter, target: Target, written: frozenset[Buffer]) -> None:
        super().__init__(out, target, written)
        self.memory = MemoryEmitter(self)
        self.sizes = SizeEmitter(out)
        self._failed = out.emit_alloca("i1")
        out.emit_instruction(f"store i1 false, {self._failed}")

    def load_failure_flag(self) -> Value:
        """Load the flag that records whether an index was out of range."""
        return self.out.emit_value("i1", 1, f"load i1, {self._failed}")

    def update_failure_flag(self, condition: Value) -> None:
        failed = self.out.emit_binary("or", self.load_failure_flag(), condition)
        self.out.emit_instruction(f"store {failed}, {self._failed}")

    def emit_expression(self, expr: Expr) -> Value:
        if expr.op is Op.CONST:
            return Value(get_element_type(expr.dtype), 1, format_literal(expr.value, expr.dtype))
        if expr.op is Op.VAR:
            return self.variables[expr]
        if expr.is_symbolic and expr.dtype == INDEX and (size := index.to_size(expr)) is not None:
            return self.sizes.emit_size(size)
        key = expr, self.get_memory_version(expr)
        if key not in self._cache:
            for part in iterate_nodes(
                expr.args if self._is_pending(expr) else (), self._is_pending
            ):
                self.get_or_emit(
                    (part, self.get_memory_version(part)), partial(self._emit_node, part)
                )
            self._cache[key] = self._emit_node(expr)
        return self._cache[key]

    def interleave_stores(self, statements: Sequence[Stmt]) -> None:
        """Interleave the operations of long stores in `statements` to fit the reorder buffer."""
        stores = [stmt for stmt in statements if isinstance(stmt, Store)]
        pending_nodes = [list(iterate_nodes([store.value], self._is_pending)) for store in stores]
        if (
            len(stores) < len(statements)
            or min(map(len, pending_nodes)) < _MIN_INTERLEAVED_OPERATIONS
        ):
            return
        loaded = (
            get_buffer(expr)
            for expr in iterate_nodes(s.value for s in stores)
            if expr.op is Op.LOAD
        )
        if {store.buffer for store in stores}.isdisjoint(loaded):
            for part in chain.from_iterable(zip(*pending_nodes, strict=False)):
                self.emit_expression(part)

    def _is_pending(self, expr: Expr) -> bool:
        """Return whether `expr` is arithmetic that has not been emitted yet.

        Such nodes are traversed iteratively, because their depth can exceed the recursion limit.
        """
        return (
            expr.op in _ARITHMETIC_OPS and (expr, self.get_memory_version(expr)) not in self._cache
        )

    def _emit_node(self, expr: Expr) -> Value:
        out, op, lane = self.out, expr.op, find_lane_variable(expr)
        width = 1 if lane is None else get_vector_width(lane.hi + 1)
        if op is Op.LANE:
            return make_vector("i64", range(width))
        if op is Op.LOAD:
            return self.memory.emit_load(expr)
        if op is Op.LINEAR:
            return self._emit_linear(expr, width)
        if op is Op.ACROSS:
            return self._emit_lane_reduction(expr.combiner, *expr.args)
        if op is Op.WHERE:
            condition = self.emit_expression(expr.args[0])
            return out.emit_select(
                condition,
                self.emit_vector(expr.args[1], width),
                self.emit_vector(expr.args[2], width),
            )
        if op is Op.UNLIKELY:
            return out.emit_intrinsic("expect", self.emit_expression(expr.args[0]), "i1 false")
        if op is Op.RARE:
            return self._emit_rare_select(expr, width)
        if op is Op.CHOOSE:
            selector, *options = expr.args
            result = options[-1]
            for option_index in reversed(range(len(options) - 1)):
                result = scalar.where(selector <= option_index, options[option_index], result)
            return self.emit_vector(result, width)
        if op is Op.BIT:
            flag, position = (scalar.cast(arg, expr.dtype) for arg in expr.args)
            return self.emit_expression(scalar.apply(Op.SHL, flag, position))
        if op in (Op.CHECKED, Op.CLAMPED):
            return self._emit_clamped_index(expr, width)
        if width > 1 and _is_bytewise_shift(expr):
            value, count = expr.args[0].args
            return emit_bytewise_shift(out, self.emit_vector(value, width), count.value)
        args = [self.emit_vector(arg, width) for arg in expr.args]
        if op in (Op.QUOTIENT, Op.REMAINDER):
            dividend, divisor = expr.args[0], index.get_divisor(expr)
            quotient = self.get_or_emit(
                (args[0], divisor),
                lambda: self.sizes.emit_quotient(args[0], divisor, dividend.lo, dividend.hi),
            )
            if op is Op.QUOTIENT:
                return quotient
            return out.emit_binary("sub", args[0], out.emit_binary("mul", quotient, args[1]))
        if op is Op.DOT:
            a, b, total, *_ = *args, self.emit_vector(scalar.const(0, expr.dtype), width)
            return emit_dot_product(out, self.target, get_instruction(expr), a, b, total)
        if op in (Op.FLOORDIV, Op.MOD):
            return self._emit_division(expr, args[0])
        if lane is not None and op in (Op.LT, Op.EQ) and all(_fits_int32(arg) for arg in expr.args):
            args = [out.emit_conversion("trunc", arg, "i32") for arg in args]
        return emit_operation(out, self.target, expr, args)

    def _emit_rare_select(self, expr: Expr, width: int) -> Value:
        out, (condition, then, otherwise) = self.out, expr.args
        lane = find_lane_variable(condition)
        usual, flags = self.emit_vector(otherwise, width), self.emit_expression(condition)
        in_any_lane = condition if lane is None else scalar.make_across(Op.OR, condition, lane)
        is_needed = self.emit_expression(scalar.mark_unlikely(in_any_lane))
        entry, rare, done = out.block, out.make_name(), out.make_name()
        out.emit_instruction(f"br {is_needed}, label %{rare}, label %{done}")
        out.start_block(rare)
        with self.enter_scope():
            selected = out.emit_select(flags, self.emit_vector(then, width), usual)
        incoming = f"[{usual.name}, %{entry}], [{selected.name}, %{out.block}]"
        out.emit_instruction(f"br label %{done}")
        out.start_block(done)
        return out.emit_value(usual.element, width, f"phi {usual.type} {incoming}")

    def _emit_linear(self, expr: Expr, width: int) -> Value:
        *outer, last = [
            part for part in self.split_by_loop_depth(expr) if part is not index.const(0)
        ]
        if not outer:
            *others, (atom, scale) = index.get_terms(expr)[0].items()
            if not others:
                return self.out.emit_binary(
                    "mul", self.emit_expression(atom), self.emit_vector(index.const(scale), width)
                )
            last = atom * scale
        return self.out.emit_binary(
            "add", self.emit_vector(expr - last, width), self.emit_vector(last, width)
        )

    def _emit_division(self, expr: Expr, value: Value) -> Value:
        """Emit the floordiv or mod `expr` as unsigned, biasing `value` to be nonnegative."""
        out, divisor, dividend = self.out, expr.divisor, expr.args[0]
        bias = max(0, -(dividend.lo // divisor))

        def emit_constant(constant: int, element: str = "i64") -> Value:
            return out.emit_splat(make_integer(constant, element), value.width)

        if bias:
            value = out.emit_binary("add", value, emit_constant(bias * divisor))
        if dividend.hi + bias * divisor in _INT32_RANGE and divisor in _INT32_RANGE:
            value = out.emit_conversion("trunc", value, "i32")
        result = out.emit_binary(
            "urem" if expr.op is Op.MOD else "udiv", value, emit_constant(divisor, value.element)
        )
        result = out.emit_conversion("zext", result, "i64")
        return (
            out.emit_binary("sub", result, emit_constant(bias))
            if bias and expr.op is Op.FLOORDIV
            else result
        )

    def _emit_clamped_index(self, expr: Expr, width: int) -> Value:
        value = scalar.cast(expr.args[0], "int64")
        clamped = scalar.apply(Op.MIN, scalar.apply(Op.MAX, value, 0), expr.extent - 1)
        is_out_of_range, lane = scalar.apply(Op.NE, clamped, value), find_lane_variable(expr)
        if get_min(expr.extent) == 0:  # An empty axis has no valid index, and clamps to -1.
            is_out_of_range |= clamped < 0
            clamped = scalar.apply(Op.MAX, clamped, 0)
        if expr.op is Op.CHECKED:
            self.update_failure_flag(
                self.emit_expression(
                    is_out_of_range
                    if lane is None
                    else scalar.make_across(Op.OR, is_out_of_range, lane)
                )
            )
        return self.emit_vector(clamped, width)

    def _emit_lane_reduction(self, combiner: Op, terms: Expr, lane: Expr) -> Value:
        """Reduce `terms` over `lane` with `combiner`, halving the vector at each step."""
        out, width = self.out, get_vector_width(lane.hi + 1)
        if combiner is Op.OR and terms.op is Op.BIT and get_lane_stride(terms.args[1], lane) == 1:
            flags = self.emit_mask(terms.args[0], lane)
            bits = out.emit_value(f"i{width}", 1, f"bitcast {flags} to i{width}")
            mask = out.emit_conversion("zext", bits, get_element_type(terms.dtype))
            return out.emit_binary(
                "shl", mask, self.emit_expression(scalar.cast(terms.args[1] - lane, terms.dtype))
            )
        value = self.emit_vector(terms, width)
        if width > lane.hi + 1:
            value = out.emit_select(
                self.emit_mask(scalar.TRUE, lane),
                value,
                self.emit_vector(get_reduction_identity(combiner, terms.dtype), width),
            )
        if value.element == "i1" and width > 1:
            operation = "or" if combiner in (Op.OR, Op.MAX) else "and"
            name = f"llvm.vector.reduce.{operation}.{value.suffix}"
            return out.emit_call("i1", 1, name, value)
        combine = scalar.apply(
            combiner, scalar.make_symbol("a", terms.dtype), scalar.make_symbol("b", terms.dtype)
        )
        while value.width > 1:
            half = value.width // 2
            operands = [out.extract_lanes(value, range(start, start + half)) for start in (0, half)]
            value = emit_operation(out, self.target, combine, operands)
        return value


def _is_bytewise_shift(expr: Expr) -> bool:
    """Return whether `expr` shifts a uint32 left, and clears the bits that entered another byte."""
    if expr.op is not Op.AND or expr.dtype != "uint32" or expr.args[0].op is not Op.SHL:
        return False
    count, mask = expr.args[0].args[1], expr.args[1]
    if not (count.is_const and mask.is_const and count.value < 8):
        return False
    return bool(mask.value == (0xFF << count.value & 0xFF) * 0x01010101)


def _fits_int32(expr: Expr) -> bool:
    return expr.dtype == INDEX and expr.lo in _INT32_RANGE and expr.hi in _INT32_RANGE
