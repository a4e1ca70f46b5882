"""Validate and sanitize the strings that peers exchange."""

from loopwright_runtime.errors import UserError

MAX_KEY_LENGTH = 100


def check_key(key: object) -> str:
    """Validate `key`, the name of a board pool, and return it without surrounding whitespace."""
    text = key.strip() if isinstance(key, str) else ""
    if not 0 < len(text) <= MAX_KEY_LENGTH or not text.isprintable():
        raise UserError(
            f"a key must be a name of 1 to {MAX_KEY_LENGTH} printable characters, such as "
            f"'altra', not {repr(key)[: 2 * MAX_KEY_LENGTH]}"
        )
    return text


def sanitize_text(text: str, max_length: int = 4000) -> str:
    """Truncate `text` to `max_length` and replace unprintable characters, for a terminal or log."""
    return "".join(character if character.isprintable() else " " for character in text[:max_length])
