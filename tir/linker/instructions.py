"""Lower an entry point's steps to the instructions of native/program.h."""

from collections.abc import Callable, Mapping, Sequence
from string import Formatter

from tir.ir import sizes
from tir.ir.sizes import Size, Symbol
from tir.linker.c_text import format_array_literal, format_c_string, format_fields, shorten_text
from tir.linker.program import Address, Branch, Call, Check, Checkpoint, LoadSize, Loop, Step
from tir.linker.size_table import SizeTable

_MAX_LABEL_LENGTH = 400
_MAX_DESCRIPTION_BYTES = 200

type Instruction = dict[str, object]  # The fields of an `lw_instruction`.


class InstructionEmitter:
    """Emits the rows of an entry point's `lw_instruction` and `lw_address` arrays."""

    def __init__(
        self, table: SizeTable, kernels: Mapping[str, str], format_address: Callable[[Address], str]
    ) -> None:
        """`kernels` maps kernel symbols to C names."""
        self._table, self._kernels, self._format_address = table, kernels, format_address
        self._instructions: list[Instruction] = []
        self.address_rows: list[str] = []
        self.call_count = 0

    def emit_program(self, steps: Sequence[Step], checks: Sequence[Check]) -> list[str]:
        """Return the instructions of `steps`, with each of `checks` as early as it can run."""
        pending = list(checks)
        for step in steps:
            pending = self._emit_ready_checks(pending)
            self._emit_step(step)
        for check in pending:
            self._emit_step(check)
        self._append("RETURN")
        return list(map(format_fields, self._instructions))

    def _emit_ready_checks(self, checks: Sequence[Check]) -> list[Check]:
        """Emit the `checks` whose symbols are defined, and return the others."""
        pending = []
        for check in checks:
            if all(map(self._table.is_defined, (*check.condition, *check.values))):
                self._emit_step(check)
            else:
                pending.append(check)
        return pending

    def _emit_step(self, step: Step) -> None:
        table = self._table
        match step:
            case Call():
                self._emit_call(step)
            case LoadSize(symbol, address, description, fix):
                address_index = self._add_addresses(address)
                block = table.start_block([symbol])
                index = table.get_index(symbol)
                self._append("LOAD_SIZE", address_index=address_index, size_index=index)
                self._append("COMPUTE_SIZES", compute_sizes=block)
                self._emit_range_check(symbol, description, fix)
            case Check(condition, message, values):
                texts = [""]
                for text, field_name, _, _ in Formatter().parse(message):
                    texts[-1] += text
                    texts += [""] * (field_name is not None)
                self._emit_failure(table.add_failure_flag(condition), texts, values)
            case Branch():
                self._emit_branch(step)
            case Loop():
                self._emit_loop(step)
            case Checkpoint(address, shape, byte_strides, itemsize):
                arrays = (
                    f"(const lw_size[]){{{', '.join(map(table.add_size, values))}}}"
                    for values in (shape, byte_strides)
                )
                region = f"{{{', '.join(arrays)}, {len(shape)}, {itemsize}}}"
                self._append(
                    "CHECKPOINT", address_index=self._add_addresses(address), region=region
                )

    def _emit_call(self, call: Call) -> None:
        label = format_c_string(_format_label(call))
        self._append(
            "CALL",
            size_index=self._table.add_failure_flag(call.condition),
            address_index=self._add_addresses(*call.args),
            call=f"{{{self._kernels[call.symbol]}, {label}, {len(call.args)}, {self.call_count}}}",
        )
        self.call_count += 1

    def _emit_branch(self, branch: Branch) -> None:
        skip_then = self._append("JUMP_UNLESS", address_index=self._add_addresses(branch.predicate))
        with self._table.open_scope():
            self._emit_steps(branch.then_steps)
        skip_else = self._append("JUMP")
        skip_then["target"] = len(self._instructions)
        with self._table.open_scope():
            self._emit_steps(branch.else_steps)
        skip_else["target"] = len(self._instructions)

    def _emit_loop(self, loop: Loop) -> None:
        table = self._table
        trip_count = None if loop.trip_count is None else table.format_size(loop.trip_count)
        with table.open_scope():
            header = table.start_block([loop.index])
            index = f"sizes[{table.get_index(loop.index)}]"
            table.add_statement(f"{index} += 1;")
            self._append("COMPUTE_SIZES", compute_sizes=table.start_block())
            table.add_statement(f"{index} = -1;")
            start = len(self._instructions)
            self._append("COMPUTE_SIZES", compute_sizes=header)
            exits = []
            if trip_count is not None:
                is_done = table.add_expression(f"{index} >= {trip_count}")
                exits.append(self._append("JUMP_IF", size_index=is_done))
            if loop.predicate is not None:
                address_index = self._add_addresses(loop.predicate)
                exits.append(self._append("JUMP_UNLESS", address_index=address_index))
            if loop.trip_count is None or sizes.get_max(loop.trip_count) > loop.index.max + 1:
                message = (
                    f"{_shorten_description(loop.description or 'a loop')} would exceed its limit "
                    f"of {loop.index.max + 1} iterations{_format_fix(loop.fix)}"
                )
                self._emit_failure(table.add_expression(f"{index} > {loop.index.max}"), [message])
            self._emit_steps(loop.steps)
            self._append("JUMP", target=start)
        for instruction in exits:
            instruction["target"] = len(self._instructions)
        if loop.count is not None:
            self._append("COMPUTE_SIZES", compute_sizes=table.start_block([loop.count]))
            table.add_statement(f"sizes[{table.get_index(loop.count)}] = {index};")
            description = f"the iteration count of {loop.description or 'a loop'}"
            self._emit_range_check(loop.count, description, loop.fix)

    def _emit_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._emit_step(step)

    def _emit_range_check(self, symbol: Symbol, description: str, fix: str) -> None:
        value = f"sizes[{self._table.get_index(symbol)}]"
        is_outside = self._table.add_expression(f"{value} < {symbol.min} || {value} > {symbol.max}")
        texts = [
            f"{_shorten_description(description)} is ",
            f", outside the range {symbol.min} to {symbol.max}{_format_fix(fix)}",
        ]
        # Unlike `symbol.size`, this is not a constant if the range has one value.
        self._emit_failure(is_outside, texts, [sizes.SymbolicSize((((symbol,), 1),))])

    def _emit_failure(self, flag: int, texts: Sequence[str], values: Sequence[Size] = ()) -> None:
        """Fail if the size with index `flag` is nonzero. `values` go between `texts`."""
        if not flag:
            return
        *strings, last = (format_c_string(shorten_text(x, _MAX_LABEL_LENGTH)) for x in texts)
        rows = [f"{x}, {self._table.add_size(v)}" for x, v in zip(strings, values, strict=True)]
        message = format_array_literal("lw_message", [*rows, f"{last}, .is_last = true"])
        self._append("FAIL_IF", size_index=flag, message=message)

    def _add_addresses(self, *addresses: Address) -> int:
        """Append `addresses` to the table, and return the index of the first."""
        first_index = len(self.address_rows)
        self.address_rows += map(self._format_address, addresses)
        return first_index

    def _append(self, opcode: str, **fields: object) -> Instruction:
        self._instructions.append({"opcode": f"LW_{opcode}", **fields})
        return self._instructions[-1]


def _shorten_description(description: str) -> str:
    return shorten_text(description, _MAX_DESCRIPTION_BYTES)


def _format_fix(fix: str) -> str:
    return f": {fix}" if fix else ""


def _format_label(call: Call) -> str:
    """Return the label of `call` for error messages: its symbol and the strings in its `info`."""
    details = [
        f"{key} {', '.join(map(repr, values))}"
        for key, value in call.info.items()
        for values in [value if isinstance(value, list | tuple) else [value]]
        if values and all(isinstance(item, str) and "\n" not in item for item in values)
    ]
    label = f"the kernel {call.symbol}" + (f" ({'; '.join(details)})" if details else "")
    return label if len(label) <= _MAX_LABEL_LENGTH else label[:_MAX_LABEL_LENGTH] + "...)"
