"""Emit run-time sizes, each once in a function's entry block, and divisions by them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from tir.codegen.ir_writer import IRWriter, Value, make_integer
from tir.ir import sizes
from tir.ir.sizes import Atom, Size, Symbol


class SizeEmitter:
    def __init__(self, out: IRWriter) -> None:
        self._out = out
        self._values: dict[Size, Value] = {}

    def bind_symbol(self, symbol: Symbol, value: Value) -> None:
        """Bind `symbol` to `value`, and move all emitted instructions to the entry block."""
        self._values[symbol.size] = value
        self._move_to_entry_block(0)

    def emit_size(self, size: Size) -> Value:
        with self._enter_entry_block():
            return self._emit_polynomial(size)

    def emit_quotient(self, dividend: Value, divisor: Size, lo: int, hi: int) -> Value:
        """Emit `dividend

        divisor`, where `lo <= dividend <= hi`.
        """
        out, max_magnitude = self._out, max(hi, -lo)
        # With m = 2**shift // d + 1, x * m >> shift is x // d as long as x * d < 2**shift.
        shift = (max_magnitude * sizes.get_max(divisor)).bit_length()
        max_multiplier = 2**shift // max(sizes.get_min(divisor), 1) + 1
        if shift >= 63 or max_magnitude * max_multiplier >= 2**64:
            return self._emit_floordiv(dividend, self.emit_size(divisor))
        multiplier = self.emit_size(2**shift // divisor + 1)

        def divide_unsigned(magnitude: Value) -> Value:
            product = out.emit_binary("mul", magnitude, out.emit_splat(multiplier, dividend.width))
            return out.emit_binary(
                "lshr", product, out.emit_splat(make_integer(shift), dividend.width)
            )

        if lo >= 0:
            return divide_unsigned(dividend)
        return self._emit_signed(dividend, divide_unsigned)

    @contextmanager
    def _enter_entry_block(self) -> Iterator[None]:
        """Move the instructions emitted in this context to the entry block."""
        start = len(self._out.lines)
        yield
        self._move_to_entry_block(start)

    def _move_to_entry_block(self, start: int) -> None:
        self._out.prologue.extend(self._out.lines[start:])
        del self._out.lines[start:]

    def _emit_polynomial(self, size: Size) -> Value:
        if isinstance(size, int):
            return make_integer(size)
        if size not in self._values:
            terms = [
                self._fold_values("mul", [make_integer(scale), *map(self._emit_atom, monomial)])
                for monomial, scale in size.terms
            ]
            self._values[size] = self._fold_values("add", terms)
        return self._values[size]

    def _fold_values(self, opcode: str, values: list[Value]) -> Value:
        return reduce(lambda a, b: self._out.emit_binary(opcode, a, b), values)

    def _emit_atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self._values[atom.size]
        left, right = self._emit_polynomial(atom.left), self._emit_polynomial(atom.right)
        if atom.kind != "floordiv":
            return self._out.emit_intrinsic(f"s{atom.kind}", left, right)
        quotient = self._emit_floordiv(left, right)
        if isinstance(atom.right, int):
            return quotient
        # LLVM's strength reduction never hoists an expression that contains a division by a
        # variable, and would recompute addresses in the innermost loop. This hides the division.
        return self._out.emit_value("i64", 1, f'call i64 asm "", "=r,0"({quotient}) memory(none)')

    def _emit_floordiv(self, dividend: Value, divisor: Value) -> Value:
        """Emit `dividend

        divisor` for a scalar `divisor`. A divisor of 0 is treated as 1.
        """
        out = self._out
        positive = out.emit_splat(
            out.emit_intrinsic("smax", divisor, make_integer(1)), dividend.width
        )
        return self._emit_signed(dividend, lambda x: out.emit_binary("udiv", x, positive))

    def _emit_signed(self, dividend: Value, divide: Callable[[Value], Value]) -> Value:
        """Extend the unsigned `divide` to any `dividend`: x // d is ~(~x // d) for x < 0."""
        out = self._out
        sign = out.emit_binary("ashr", dividend, out.emit_splat(make_integer(63), dividend.width))
        return out.emit_binary("xor", divide(out.emit_binary("xor", dividend, sign)), sign)
