"""Load, run and time a compiled library. Needs only numpy."""

from loopwright_runtime.description import (
    RANDOM_STATE,
    Dimension,
    TensorSpec,
    read_attachment,
    read_description,
)
from loopwright_runtime.errors import UserError
from loopwright_runtime.model import Model, Timing, load

__all__ = [
    "RANDOM_STATE",
    "Dimension",
    "Model",
    "TensorSpec",
    "Timing",
    "UserError",
    "load",
    "read_attachment",
    "read_description",
]
