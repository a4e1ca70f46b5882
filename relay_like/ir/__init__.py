"""The graph IR, with its printer and verifier."""

from relay_like.ir.errors import ShapeMismatchError

__all__ = ["ShapeMismatchError"]
