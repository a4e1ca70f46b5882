"""Progress updates and the final report of a tuning run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from schedules.tuning_log.records import Record
from schedules.tuning_log.replay import format_counts

_MAX_LISTED_KERNELS = 10


@dataclass(frozen=True)
class Progress:
    """A progress update.

    `gain` is the speedup estimated from single trials, which usually exceeds the final speedup.
    """

    step: str
    trials: int
    gain: float
    seconds_left: float

    def __str__(self) -> str:
        remaining = f"{max(self.seconds_left, 0):.0f} s left"
        return f"{self.step}: {self.trials} trials, about {self.gain:.2f}x so far, {remaining}"


@dataclass(frozen=True)
class Comparison:
    """The whole model's median times, measured interleaved on one machine."""

    untuned_seconds: float
    tuned_seconds: float

    @property
    def gain(self) -> float:
        return self.untuned_seconds / self.tuned_seconds


@dataclass(frozen=True)
class CycleComparison:
    """The simulated cycles of the offloaded kernels that are tuned."""

    untuned_cycles: int
    tuned_cycles: int

    @property
    def gain(self) -> float:
        return self.untuned_cycles / self.tuned_cycles


@dataclass(frozen=True)
class Report:
    """The result of a tuning run.

    `best` maps each tuned task to the record that a build applies. `untuned` maps each other task
    to the reason that it has no such record.
    """

    seconds: float
    search_seconds: float
    trials: int
    earlier_trials: int
    failures: Mapping[str, int]
    example: Record | None  # the most severe failure
    best: Mapping[str, Record] = field(repr=False)
    untuned: Mapping[str, str]
    model: Comparison | None = None
    notes: tuple[str, ...] = ()
    accelerator: CycleComparison | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `loopwright tune --json` prints."""
        model = self.model and {
            "untuned_seconds": self.model.untuned_seconds,
            "tuned_seconds": self.model.tuned_seconds,
        }
        return {
            "seconds": self.seconds,
            "search_seconds": self.search_seconds,
            "trials": self.trials,
            "earlier_trials": self.earlier_trials,
            "failures": self.failures,
            "example": self.example and self.example.to_dict(),
            "best": {key: record.to_dict() for key, record in self.best.items()},
            "untuned": self.untuned,
            "model": model,
            "notes": self.notes,
            **({"accelerator": asdict(self.accelerator)} if self.accelerator else {}),
        }

    def __str__(self) -> str:
        rate = self.trials / max(self.search_seconds, 1e-9)
        improved = sum(
            bool(x.default_seconds) or x.cycles < x.default_cycles for x in self.best.values()
        )
        lines = [
            f"{self.trials} trials in {self.seconds:.0f} s ({rate:.1f} a second while searching)"
            + (f", after {self.earlier_trials} in the log" if self.earlier_trials else ""),
            f"{len(self.best)} of {len(self.best) + len(self.untuned)} distinct kernels are tuned, "
            f"and {improved} of those beat the default",
        ]
        listed = list(self.untuned.items())[:_MAX_LISTED_KERNELS]
        lines += [f"  untuned: {key}: {reason}" for key, reason in listed]
        if len(self.untuned) > _MAX_LISTED_KERNELS:
            lines.append(f"  and {len(self.untuned) - _MAX_LISTED_KERNELS} more")
        if self.example is not None:
            lines.append(
                f"rejected: {format_counts(self.failures)}, such as "
                f"{describe_failure(self.example)}"
            )
        if model := self.model:
            lines.append(
                f"whole model: {model.untuned_seconds * 1e3:.4g} ms untuned, "
                f"{model.tuned_seconds * 1e3:.4g} ms tuned ({model.gain:.2f}x)"
            )
        if cycles := self.accelerator:
            lines.append(
                f"offloaded kernels: {cycles.untuned_cycles:,} simulated cycles untuned, "
                f"{cycles.tuned_cycles:,} tuned ({cycles.gain:.3f}x)"
            )
        return "\n".join([*lines, *self.notes])


def describe_failure(failure: Record) -> str:
    return f"{failure.configuration_text} for {failure.workload}: {failure.error}"
