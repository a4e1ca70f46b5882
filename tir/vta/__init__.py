"""The VTA code generator: from tensorized loop nests to an instruction stream."""

from tir.vta.intrinsics import VtaIntrinsics, get_intrinsics

__all__ = ["VtaIntrinsics", "get_intrinsics"]
