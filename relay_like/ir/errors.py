"""The error for symbolic extents that an operator requires to be equal."""

from collections.abc import Sequence
from typing import Any

from loopwright_runtime import UserError
from tir import Size, sizes


class ShapeMismatchError(UserError):
    """An operator requires `left` to equal `right`, but their ranges do not prove equality."""

    def __init__(self, message: str, left: Size, right: Size) -> None:
        super().__init__(message)
        self.left, self.right = left, right

    def __reduce__(self) -> tuple[Any, ...]:
        return ShapeMismatchError, (str(self), self.left, self.right)


def make_mismatch_error(message: str, left: Size, right: Size) -> UserError:
    """Return the error with `message` for the unequal extents `left` and `right`."""
    if sizes.is_static((left, right)):
        return UserError(message)
    return ShapeMismatchError(
        f"{message}: {left} and {right} must be equal for all of "
        f"{sizes.format_ranges((left, right))}; use one Dim for axes that have the same size",
        left,
        right,
    )


def check_equal_extents(left: Sequence[Size], right: Sequence[Size], message: str) -> None:
    """Raise a UserError with `message` unless the shapes `left` and `right` are proven equal."""
    if len(left) != len(right):
        raise UserError(message)
    for a, b in zip(left, right, strict=True):
        if not sizes.are_equal(a, b):
            raise make_mismatch_error(message, a, b)
