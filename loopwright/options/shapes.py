"""Parse the sizes, ranges and shapes of --dim and --shape."""

import re
import unicodedata
from typing import NamedTuple

from loopwright_runtime import UserError

MAX_SIZE = 2**31 - 1
_RANGE_PATTERN = re.compile(r"(\d+)\.\.(\d+)(?::(\d+))?")


class SizeRange(NamedTuple):
    """The arguments of a `relay_like.Dim`."""

    min: int
    max: int
    typical: int | None


def parse_size(text: str) -> int | SizeRange:
    """Parse `text` as N, MIN..MAX or MIN..MAX:TYPICAL.

    Raise ValueError for another syntax, and UserError for a range that is malformed or empty.
    """
    text = _normalize_text(text).strip()
    if not (match := _RANGE_PATTERN.fullmatch(text)):
        if ".." in text:
            raise UserError("a range is MIN..MAX or MIN..MAX:TYPICAL, as in 1..512 or 1..512:64")
        return int(text)
    size = SizeRange(int(match[1]), int(match[2]), int(match[3]) if match[3] else None)
    if size.min > size.max:
        raise UserError(f"the minimum {size.min} exceeds the maximum {size.max}: swap them")
    if not 1 <= size.max <= MAX_SIZE:
        raise UserError(f"the maximum must be from 1 to {MAX_SIZE}, not {size.max}")
    if size.typical is not None and not size.min <= size.typical <= size.max:
        raise UserError(f"the typical size {size.typical} is outside {size.min}..{size.max}")
    return size


def parse_shape(text: str) -> tuple[int | SizeRange, ...]:
    """Parse `text` as a shape: 1..8x3x8, or the form that Python, numpy or torch prints."""
    inside = _normalize_text(text).strip().strip("()[]").strip().removesuffix(",")
    separator = r"\s*[xX\N{MULTIPLICATION SIGN}*,]\s*|\s+"
    return tuple(map(parse_size, re.split(separator, inside))) if inside else ()


def _normalize_text(text: str) -> str:
    return re.sub(r"\s*(\.\.|:)\s*", r"\1", unicodedata.normalize("NFKC", text))
