"""Print a graph in Relay's text format. User-defined names that are not identifiers are quoted."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

_MAX_INLINE_ELEMENTS = 8


class FunctionPrinter:
    """Accumulates the text of one function. Nodes are opaque keys, added in postorder."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._operand_texts: dict[Hashable, str] = {}
        self._statements: list[str] = []
        self._constant_count = 0

    def has_node(self, node: Hashable) -> bool:
        return node in self._operand_texts

    def add_assignment(self, target: str, node: Hashable) -> None:
        self._statements.append(f"  {target} = {self._operand_texts[node]};")

    def add_variable(self, node: Hashable, name: str) -> None:
        self._operand_texts[node] = "%" + quote_name(name)

    def add_constant(self, node: Hashable, value: NDArray[Any], type_text: str) -> None:
        if value.size <= _MAX_INLINE_ELEMENTS:
            self._operand_texts[node] = _format_literal(value)
        else:
            self._operand_texts[node] = f"meta[Constant][{self._constant_count}] /* {type_text} */"
            self._constant_count += 1

    def add_call(
        self,
        node: Hashable,
        operator: str,
        args: Sequence[Hashable],
        attributes: Mapping[str, object],
        type_text: str,
        sources: Sequence[str],
    ) -> None:
        name = self._operand_texts[node] = f"%{len(self._statements)}"
        operands = [self._operand_texts[arg] for arg in args]
        operands += [f"{key}={value!r}" for key, value in attributes.items()]
        origin = f" from {', '.join(map(quote_name, sources))}" if sources else ""
        self._statements.append(
            f"  {name} = {quote_name(operator)}({', '.join(operands)}) /* {type_text}{origin} */;"
        )

    def format_function(
        self,
        params: Sequence[tuple[Hashable, str]],
        outputs: Sequence[tuple[Hashable, str]],
        ranges: str = "",
    ) -> str:
        """Return the function's text. `params` and `outputs` pair each node with its type.

        `ranges` describes the symbols in the types.
        """
        texts = self._operand_texts
        signature = ", ".join(f"{texts[node]}: {type_text}" for node, type_text in params)
        result_type = _format_tuple([type_text for _, type_text in outputs])
        result = _format_tuple([texts[node] for node, _ in outputs])
        constraints = f" where {ranges}" if ranges else ""
        header = f"def @{self._name}({signature}) -> {result_type}{constraints} {{"
        return "\n".join([header, *self._statements, f"  {result}", "}"])


def quote_name(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else json.dumps(name)


def _format_literal(value: NDArray[Any]) -> str:
    text = ", ".join(str(element) for element in value.flat)
    shape = f", shape={value.shape}" if value.ndim > 1 else ""
    return f"{value.dtype.name}({text if value.ndim == 0 else f'[{text}]'}{shape})"


def _format_tuple(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"({', '.join(items)})"
