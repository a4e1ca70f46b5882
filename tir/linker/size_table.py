"""Generate the C code that evaluates an entry point's run-time sizes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tir.ir import sizes
from tir.ir.sizes import Atom, Size, Symbol


class SizeTable:
    """Assigns each distinct size an index in the C array `sizes`, and emits code to fill the array.

    Element 0 is always 0. The code consists of blocks, each a C function that must run after the
    symbols that it was started with are stored. A size is computed in the earliest block in which
    all its symbols are known, so a loop recomputes only the sizes that vary in it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._indices = {"0": 0}
        self._atom_indices: dict[Atom, int] = {}
        self._block_by_index = [0]
        self._blocks: list[list[str]] = []
        self._first_open_block = 0

    @property
    def count(self) -> int:
        return len(self._block_by_index)

    def start_block(self, symbols: Iterable[Symbol] = ()) -> str:
        """Give each of `symbols` a new element, and return the name of the block's C function."""
        symbols = list(symbols)
        if any(symbol in self._atom_indices for symbol in symbols):  # Quotients use old elements.
            self._atom_indices = {
                atom: index
                for atom, index in self._atom_indices.items()
                if isinstance(atom, Symbol)
            }
        for symbol in symbols:
            self._atom_indices[symbol] = self._indices[f"sizes[{self.count}]"] = self.count
            self._block_by_index.append(len(self._blocks))
        self._blocks.append([])
        return f"{self._name}_{len(self._blocks) - 1}"

    def close_blocks(self) -> None:
        """Add no more sizes to the existing blocks."""
        self._first_open_block = len(self._blocks)

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Limit the symbols that are defined in the `with` statement to that statement."""
        outer_indices = dict(self._atom_indices)
        yield
        self._atom_indices = outer_indices

    def is_defined(self, size: Size) -> bool:
        return all(symbol in self._atom_indices for symbol in sizes.find_symbols([size]))

    def get_index(self, symbol: Symbol) -> int:
        if symbol not in self._atom_indices:
            raise ValueError(f"{symbol} is used outside the scope of its definition")
        return self._atom_indices[symbol]

    def add_statement(self, statement: str) -> None:
        """Append a C statement to the latest block."""
        self._blocks[-1].append(statement)

    def add_size(self, size: Size) -> str:
        """Return an `lw_size` initializer for `size`."""
        terms = sizes.get_terms(size)
        constant = dict(terms).get((), 0)
        return f"{{{self.add_expression(self.format_size(size - constant))}, {constant}}}"

    def add_failure_flag(self, condition: Iterable[Size]) -> int:
        """Return the index of an element that is nonzero if any size in `condition` is below 1."""
        tests = [f"{self.format_size(size)} < 1" for size in condition if sizes.get_min(size) < 1]
        return self.add_expression(" || ".join(tests) or "0")

    def add_expression(self, expression: str) -> int:
        """Return the index of an element that has the value of a C `expression` of `sizes`."""
        if expression not in self._indices:
            operands = map(int, re.findall(r"sizes\[(\d+)\]", expression))
            block = max([self._first_open_block, *(self._block_by_index[x] for x in operands)])
            self._blocks[block].append(f"sizes[{self.count}] = {expression};")
            self._indices[expression] = self.count
            self._block_by_index.append(block)
        return self._indices[expression]

    def format_size(self, size: Size) -> str:
        """Return `size` as a C expression."""
        products = (
            [str(scale)] * (scale != 1 or not monomial) + list(map(self._format_atom, monomial))
            for monomial, scale in sizes.get_terms(size)
        )
        return " + ".join(map(" * ".join, products)) or "0"

    def emit_functions(self) -> list[str]:
        """Return the C function of each block."""
        return [
            f"static void {self._name}_{index}(int64_t *sizes) {{\n{'\n'.join(statements)}\n}}"
            for index, statements in enumerate(self._blocks)
        ]

    def _format_atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"sizes[{self.get_index(atom)}]"
        if atom not in self._atom_indices:
            left, right = self.format_size(atom.left), self.format_size(atom.right)
            self._atom_indices[atom] = self.add_expression(f"lw_{atom.kind}({left}, {right})")
        return f"sizes[{self._atom_indices[atom]}]"
