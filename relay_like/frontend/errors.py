"""Error reporting shared by the importers."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.errors import suggest_names
from relay_like.ir import ShapeMismatchError
from relay_like.ir.expr import Expr


class UnsupportedOperatorError(UserError):
    """The importer has no definition of an operator."""


def format_suggestion(name: object, known: Iterable[str]) -> str:
    """Return an error message suffix that lists the `known` names closest to `name`."""
    names = list(known)
    if suggestion := suggest_names(name, names):
        return suggestion
    listed = ", ".join(map(repr, names[:10])) or "none"
    return f"available names: {listed}{', ...' * (len(names) > 10)}"


def make_unsupported_error(uses: Mapping[str, Sequence[str]], hint: str) -> UserError:
    """Return one error that lists all unsupported operators, followed by `hint`.

    `uses` maps each operator to the names of its nodes.
    """
    lines = [
        f"  {repr(operator)[1:-1]}: {len(names)} node{'s' * (len(names) > 1)}, such as {names[0]!r}"
        for operator, names in sorted(uses.items())
    ]
    return UserError("\n".join(["the model uses unsupported operators:", *lines, hint]))


@contextlib.contextmanager
def add_error_context(context: str, operands: Iterable[object]) -> Iterator[None]:
    """Prefix `context` to conversion errors, and re-raise them as `UserError`.

    An operand of the wrong rank or an attribute of the wrong length raises a built-in exception.
    The message then lists the types of `operands`.
    """
    try:
        with np.errstate(all="ignore"):
            yield
    except ShapeMismatchError as error:
        raise ShapeMismatchError(f"{context}: {error}", error.left, error.right) from None
    except UnsupportedOperatorError as error:
        raise UnsupportedOperatorError(f"{context}: {error}") from None
    except UserError as error:
        raise UserError(f"{context}: {error}") from None
    except (ValueError, IndexError, ArithmeticError, MemoryError) as error:
        types = ", ".join(str(operand.type) for operand in operands if isinstance(operand, Expr))
        raise UserError(
            f"{context}: the attributes and operands ({types}) are incompatible ({error}); check "
            "the input shapes and that the model is valid"
        ) from error
