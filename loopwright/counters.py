"""Per-process counters of the `torch.compile` backend. Reading them does not import torch."""

import threading
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metrics:
    compilations: int = 0  # libraries built
    cache_hits: int = 0  # runs of a library that an earlier call built
    fallbacks: int = 0  # runs in PyTorch, of a whole graph or of one operator
    kernels_compiled: int = 0
    kernels_from_disk: int = 0
    compile_seconds: float = 0
    run_seconds: float = 0  # inside libraries
    fallback_reasons: Mapping[str, int] = field(default_factory=dict)


class FallbackWarning(UserWarning):
    """Some work falls back to eager PyTorch. Issued once per reason."""


# Global, because torch.compile returns no object that could own them. They affect no decision.
_lock = threading.Lock()
_totals: Counter[str] = Counter()
_reasons: Counter[str] = Counter()


def metrics(reset: bool = False) -> Metrics:
    """Return a snapshot of the counters. If `reset` is true, then set them to zero."""
    with _lock:
        totals: dict[str, Any] = dict(_totals)
        snapshot = Metrics(**totals, fallbacks=_reasons.total(), fallback_reasons=dict(_reasons))
        if reset:
            _totals.clear()
            _reasons.clear()
    return snapshot


def increment_counters(**amounts: float) -> None:
    with _lock:
        _totals.update(amounts)


def count_fallback(reason: str) -> None:
    """Count one fallback for `reason`, and issue a warning at its first occurrence."""
    with _lock:
        _reasons[reason] += 1
        is_new = _reasons[reason] == 1
    if is_new:
        warnings.warn(f"loopwright falls back to PyTorch: {reason}", FallbackWarning, stacklevel=2)
