"""The result of a rewrite that does not apply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rejection:
    """The reason that a rewrite did not apply; shown in the precision and quantization reports."""

    reason: str
