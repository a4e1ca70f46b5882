"""Structural fingerprints: structurally equal values have equal digests in every process."""

import hashlib
from dataclasses import fields, is_dataclass

import numpy as np

from tir.ir.expr import Expr, iterate_nodes
from tir.ir.sizes import SymbolicSize
from tir.ir.stage import Tensor, sort_topologically


def compute_fingerprint(value: object) -> str:
    """Return a digest of `value`: dataclasses, tuples, numbers, strings, expressions and tensors.

    Printed text is not sufficient, since distinct variables can share a name. Only the field values
    of a dataclass are hashed, so renaming a class or a field changes no digest.
    """
    digest = hashlib.sha256()
    indices: dict[object, int] = {}

    def encode_value(part: object) -> object:
        if isinstance(part, Expr):
            for expr in iterate_nodes([part], lambda expr: expr not in indices):
                indices[expr] = len(indices)
                update_digest(expr.get_fields())
            return "expression", indices[part]
        if isinstance(part, Tensor):
            if part not in indices:
                unseen = [tensor for tensor in sort_topologically([part]) if tensor not in indices]
                indices.update({tensor: n for n, tensor in enumerate(unseen, len(indices))})
                for tensor in unseen:
                    update_digest(_get_field_values(tensor))
            return "tensor", indices[part]
        if isinstance(part, tuple | list):
            return [encode_value(item) for item in part]
        if isinstance(part, SymbolicSize):
            return "size", encode_value(part.terms)
        if isinstance(part, np.generic):
            return part.item()
        if part is None or isinstance(part, str | int | float):
            return part
        return "record", encode_value(_get_field_values(part))

    def update_digest(part: object) -> None:
        digest.update(ascii(encode_value(part)).encode())

    update_digest(value)
    return digest.hexdigest()


def _get_field_values(value: object) -> list[object]:
    """Return the values of the fields of the dataclass `value` that `==` compares."""
    if not is_dataclass(value):
        raise TypeError(f"cannot fingerprint type {type(value).__name__}: expected a dataclass")
    return [getattr(value, field.name) for field in fields(value) if field.compare]
