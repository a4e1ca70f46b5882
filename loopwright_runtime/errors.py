"""The exception that every package raises for invalid user input, and validation helpers."""

import difflib
from collections.abc import Iterable
from numbers import Integral


class UserError(Exception):
    """An error whose message names the cause and the fix. It is shown without a traceback."""


def check_integer(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int, or raise `UserError` for `name` if not in [minimum, maximum]."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise UserError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def suggest_names(name: object, known_names: Iterable[str]) -> str:
    """Return "did you mean 'a' or 'b'?" for the `known_names` most similar to `name`, or "".

    Names that contain `name` come first, shortest first. The comparison ignores case.
    """
    query = str(name).lower()
    names = {known.lower(): known for known in sorted(known_names)}
    containing = sorted((key for key in names if len(query) > 1 and query in key), key=len)
    matches = list(dict.fromkeys(containing + difflib.get_close_matches(query, names)))[:4]
    return f"did you mean {' or '.join(repr(names[key]) for key in matches)}?" if matches else ""
