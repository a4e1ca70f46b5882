"""The exception for an illegal scheduling step."""

from collections.abc import Sequence

from loopwright_runtime import UserError
from tir.scheduling.loops import Loop, Nest


class ScheduleError(UserError):
    """A rejected scheduling step, with its `reason` and the `offending_loops` of `nest`.

    The message is formatted lazily, since a tuner discards most of these exceptions.
    """

    def __init__(
        self, reason: str, nest: Nest | None = None, offending_loops: Sequence[Loop] = ()
    ) -> None:
        super().__init__(reason)
        self.reason, self.nest, self.offending_loops = reason, nest, offending_loops
        self.step: object = None

    def __str__(self) -> str:
        lines = [self.reason if self.step is None else f"cannot {self.step}: {self.reason}"]
        for depth, loop in enumerate(self.nest.order if self.nest else ()):
            mark = self.nest.marks.get(loop) if self.nest else None
            indent = "  " * (depth + 1)
            lines.append(f"{indent}for {loop}:" + (f"  # {mark}" if mark else ""))
            if loop in self.offending_loops:
                lines.append(f"{indent}    {'^' * len(repr(loop))}")
        return "\n".join(lines)
