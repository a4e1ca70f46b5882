"""The command line and its reports. Modules import the compiler lazily."""

from loopwright.counters import FallbackWarning, Metrics, metrics

__all__ = ["FallbackWarning", "Metrics", "metrics"]
