"""Declare an algorithm's knobs with their serialized names, and validate their values."""

from collections.abc import Collection
from dataclasses import MISSING, Field, field
from typing import Any

from loopwright_runtime import UserError

_MAX_QUOTED_LENGTH = 40  # of a value from a log, in a message


def knob(name: str, default: Any = MISSING) -> Any:
    """Declare a field that logs and library descriptions store as `name`."""
    return field(default=default, metadata={"name": name})


def optional_knob[Value](name: str, default: Value, *fine_values: Value) -> Value:
    """Declare a knob that is not serialized when it equals `default`.

    Adding such a knob therefore changes no stored record. The effect of `fine_values` is too small
    to model, so only the tuner measures them.
    """
    return field(default=default, metadata={"name": name, "optional": True, "fine": fine_values})


def get_knob_name(knob_field: Field[Any]) -> str:
    """Return the serialized name of `knob_field`, which defaults to its Python name."""
    return str(knob_field.metadata.get("name", knob_field.name))


def check_condition(condition: object, reason: str) -> None:
    """Raise a UserError with `reason` unless `condition` holds."""
    if not condition:
        raise UserError(reason)


def check_range(name: str, value: object, maximum: int) -> None:
    """Require the knob `name` to be an integer from 1 to `maximum`."""
    is_valid = type(value) is int and 1 <= value <= maximum
    check_condition(
        is_valid, f"{name} must be an integer from 1 to {maximum}, not {_quote_value(value)}"
    )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require the knob `name` to be one of `choices`, and of the same type."""
    is_valid = any(type(value) is type(choice) and value == choice for choice in choices)
    expected = " or ".join(map(repr, choices))
    check_condition(is_valid, f"{name} must be {expected}, not {_quote_value(value)}")


def split_knob_entries(name: str, value: object, count: int) -> list[str]:
    """Split `value`, the value of the knob `name`, into `count` space-separated entries."""
    entries = value.split(" ") if isinstance(value, str) else []
    check_condition(
        len(entries) == count, f"{name} must have {count} entries, not {_quote_value(value)}"
    )
    return entries


def _quote_value(value: object) -> str:
    return repr(value)[:_MAX_QUOTED_LENGTH]
