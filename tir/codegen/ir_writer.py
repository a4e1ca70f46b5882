"""Write LLVM IR as text: types, constants, and the instructions of one function.

No user-supplied name appears in the text: values and blocks are numbered.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tir.ir import dtypes

_FLOAT_TYPES = {"float16": "half", "float32": "float", "float64": "double"}


def get_element_type(dtype: str) -> str:
    if dtype == dtypes.BOOL:
        return "i1"
    return _FLOAT_TYPES.get(dtype) or f"i{8 * dtypes.get_itemsize(dtype)}"


def format_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def format_literal(value: Any, dtype: str) -> str:
    if dtype == dtypes.BFLOAT16:  # LLVM sees only its bits
        return str(struct.unpack(">hh", struct.pack(">f", value))[0])
    if dtype in dtypes.FLOATS:
        return "0x" + struct.pack(">d", value).hex()
    return str(value).lower()


class Value(NamedTuple):
    """An LLVM value or constant with `width` lanes of type `element`."""

    element: str
    width: int
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return format_type(self.element, self.width)

    @property
    def suffix(self) -> str:
        """This type's suffix in the name of an overloaded intrinsic."""
        element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(
            self.element, self.element
        )
        return element if self.width == 1 else f"v{self.width}{element}"


def make_integer(value: int, element: str = "i64") -> Value:
    return Value(element, 1, str(value))


def make_vector(element: str, items: Sequence[object]) -> Value:
    names = (str(item).lower() for item in items)
    return Value(element, len(items), f"<{', '.join(f'{element} {name}' for name in names)}>")


class IRWriter:
    """Builds one function's body, and adds module-level declarations to `globals`."""

    def __init__(self, module_globals: dict[str, str]) -> None:
        self.globals = module_globals
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.block = "body"
        self._count = 0

    def make_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def emit_instruction(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def emit_value(self, element: str, width: int, instruction: str) -> Value:
        name = f"%{self.make_name()}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(element, width, name)

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def emit_alloca(self, element: str, count: int = 1) -> Value:
        name = f"%{self.make_name()}"
        self.prologue.append(f"  {name} = alloca [{count} x {element}], align 64")
        return Value("ptr", 1, name)

    def emit_binary(self, opcode: str, a: Value, b: Value) -> Value:
        element = "i1" if opcode[1:4] == "cmp" else a.element
        return self.emit_value(element, a.width, f"{opcode} {a}, {b.name}")

    def emit_conversion(self, opcode: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.emit_value(
            element, value.width, f"{opcode} {value} to {format_type(element, value.width)}"
        )

    def emit_select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.emit_value(a.element, a.width, f"select {condition}, {a}, {b}")

    def emit_gep(self, pointer: Value, element: str, offset: Value) -> Value:
        if offset.name == "0":
            return pointer
        width = max(pointer.width, offset.width)
        return self.emit_value("ptr", width, f"getelementptr {element}, {pointer}, {offset}")

    def emit_shuffle(
        self, value: Value, lanes: Sequence[object], other: Value | None = None
    ) -> Value:
        second = other or value._replace(name="poison")
        text = f"shufflevector {value}, {second}, {make_vector('i32', lanes)}"
        return self.emit_value(value.element, len(lanes), text)

    def extract_lane(self, value: Value, lane: int) -> Value:
        return self.emit_value(value.element, 1, f"extractelement {value}, i32 {lane}")

    def extract_lanes(self, value: Value, lanes: range) -> Value:
        """Extract `lanes` from the vector `value`. A single lane is returned as a scalar."""
        return (
            self.emit_shuffle(value, lanes)
            if len(lanes) > 1
            else self.extract_lane(value, lanes[0])
        )

    def emit_splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if not value.name.startswith(("%", "@")):
            return Value(value.element, width, f"splat ({value})")
        vector_type = format_type(value.element, width)
        first = self.emit_value(
            value.element, width, f"insertelement {vector_type} poison, {value}, i32 0"
        )
        mask = f"<{width} x i32> zeroinitializer"
        return self.emit_value(
            value.element, width, f"shufflevector {first}, {vector_type} poison, {mask}"
        )

    def emit_call(self, element: str, width: int, function: str, *args: Value | str) -> Value:
        """Declare and call the external `function`. A string in `args` starts with its type."""
        result = format_type(element, width)
        types = ", ".join(arg.split()[0] if isinstance(arg, str) else arg.type for arg in args)
        self.globals[function] = f"declare {result} @{function}({types})"
        text = f"call {result} @{function}({', '.join(map(str, args))})"
        if element != "void":
            return self.emit_value(element, width, text)
        self.emit_instruction(text)
        return Value(element, width, "")

    def emit_intrinsic(self, name: str, first: Value, *rest: Value | str) -> Value:
        """Call the intrinsic `name`, whose result has the type of its operand `first`."""
        return self.emit_call(
            first.element, first.width, f"llvm.{name}.{first.suffix}", first, *rest
        )

    def format_function(self, header: str) -> str:
        return "\n".join(
            [
                f"{header} #0 {{",
                "entry:",
                *self.prologue,
                "  br label %body",
                "body:",
                *self.lines,
                "}",
            ]
        )
