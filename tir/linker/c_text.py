"""Format names and tables as C source."""

import re
from collections.abc import Iterable, Mapping

_MAX_NAME_LENGTH = 70  # An error message has 512 bytes, and may contain five names.


def format_c_string(text: str) -> str:
    """Return `text` as a C string literal. Question marks are escaped to prevent trigraphs."""
    data = text.encode(errors="backslashreplace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode()}"'


def shorten_text(text: str, max_bytes: int = _MAX_NAME_LENGTH) -> str:
    """Return `text` with control characters escaped, truncated to `max_bytes` bytes."""
    data = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text).encode()
    return data[:max_bytes].decode(errors="ignore") + "..." * (len(data) > max_bytes)


def format_fields(fields: Mapping[str, object]) -> str:
    return ", ".join(f".{name} = {value}" for name, value in fields.items())


def format_rows(rows: Iterable[str]) -> str:
    return f"{{\n{''.join(f'{{{row}}},\n' for row in rows)}}}"


def format_array(element: str, name: str, rows: Iterable[str]) -> str:
    """Return the definition of the array `name` of structs of type `element`."""
    return f"static const {element} {name}[] = {format_rows(rows)};"


def format_array_literal(element: str, rows: Iterable[str]) -> str:
    """Return a compound literal for an array of structs of type `element`."""
    return f"(const {element}[]){format_rows(rows)}"
