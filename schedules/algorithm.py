"""The interface of every algorithm: a configuration space, a cost model and a schedule."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from loopwright_runtime import UserError
from schedules.knobs import check_condition, get_knob_name
from schedules.layout_costs import estimate_gather_cycles, estimate_scatter_cycles
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Pool, Workload
from tir import Schedule


@dataclass(frozen=True)
class Algorithm(ABC):
    """The base class of algorithms. A subclass's fields are its knobs: ints, bools and strings.

    An instance is one configuration, and a tuning log stores only the configuration. `schedule`
    must therefore not use the cost model: every choice that depends on the cost model is a knob.

    Every method may receive a dynamic workload. `cycles` then estimates the cost at the typical
    sizes. The ranking varies those sizes, so `cycles` must accept any sizes in range. `schedule`
    must be correct for all sizes in range.
    """

    name: ClassVar[str]
    # Whether each output element is stored once, and epilogue operands are read only at its index.
    may_overwrite_operands: ClassVar[bool] = False
    # The fraction of cycles the algorithm must save to be the default on an uncalibrated target.
    min_uncalibrated_saving: ClassVar[float] = 0
    # Whether, as a size variant, it may serve only the smallest sizes of a range.
    is_for_smallest_sizes: ClassVar[bool] = False

    @classmethod
    def from_knobs(cls, knobs: Mapping[str, Any]) -> Self:
        """Return the configuration with the serialized `knobs`, without checking its legality."""
        field_names = {get_knob_name(knob): knob.name for knob in fields(cls)}
        try:
            return cls(**{field_names[name]: value for name, value in knobs.items()})
        except KeyError, TypeError:
            raise UserError(f"{cls.name} does not have the knobs {sorted(knobs)}") from None

    @property
    def knobs(self) -> dict[str, Any]:
        """The knob values by serialized name, without optional knobs at their defaults."""
        values = ((knob, getattr(self, knob.name)) for knob in fields(self))
        return {
            get_knob_name(knob): value
            for knob, value in values
            if not knob.metadata.get("optional") or value != knob.default
        }

    @property
    def base_configuration(self) -> Self:
        """This configuration with all its fine-tuning knobs at their defaults."""
        return replace(self, **{k.name: k.default for k in fields(self) if k.metadata.get("fine")})

    def generate_variants(self, workload: Any, machine: Machine) -> Iterator[Self]:
        """Yield each configuration that differs from `self` in exactly one fine-tuning knob."""
        for knob in fields(self):
            if knob.metadata.get("fine") and self._can_vary_knob(
                get_knob_name(knob), workload, machine
            ):
                yield from (replace(self, **{knob.name: v}) for v in knob.metadata["fine"])

    def check_legal(self, workload: Any, machine: Machine) -> None:
        """Raise a UserError unless `schedule` gives a correct kernel of bounded size.

        The knobs come from a file, so they can have any type and value. Override this if `space`
        is pruned by a cost model, so that refitting the model invalidates no record.
        """
        is_known = any(
            repr(configuration.knobs) == repr(self.knobs)
            for base in self.space(workload, machine)
            if base == self.base_configuration
            for configuration in (base, *base.generate_variants(workload, machine))
        )
        check_condition(is_known, f"the configuration is not in the search space of {self.name}")

    @classmethod
    def estimate_layout_cycles(cls, workload: Workload, machine: Machine) -> float:
        """Return the cycles that channels-first images in `workload` add to `cycles`.

        The default is for algorithms that vectorize over channels and model them as contiguous.
        """
        if not isinstance(workload, Conv | Pool):
            return 0
        cycles = estimate_scatter_cycles(workload, machine)
        if workload.data.strides[-1] not in (0, 1):
            cycles += cls._estimate_strided_input_cycles(workload, machine)
        return cycles / machine.threads

    @classmethod
    def _estimate_strided_input_cycles(cls, layer: Conv | Pool, machine: Machine) -> float:
        """Return the extra single-thread cycles to read the channels-first input of `layer`."""
        return estimate_gather_cycles(layer, machine)

    def list_size_variants(self, workload: Any, machine: Machine) -> Iterable[Algorithm]:
        """Return configurations that may replace `self` on a subrange of a dynamic workload.

        Each configuration must pack the weights of `workload` exactly as `self` does.
        """
        return ()

    def _can_vary_knob(self, knob: str, workload: Any, machine: Machine) -> bool:
        """Return whether the fine-tuning values of `knob` are candidates for `workload`."""
        return True

    @classmethod
    @abstractmethod
    def space(cls, workload: Any, machine: Machine) -> Iterator[Self]:
        """Yield the candidate configurations, or none if the algorithm cannot run `workload`."""

    @abstractmethod
    def cycles(self, workload: Any, machine: Machine) -> float:
        """Return the estimated cycles of `workload` on `machine`, with its weights in DRAM."""

    @abstractmethod
    def schedule(self, workload: Any, machine: Machine) -> Schedule:
        """Return the schedule of `workload` for `machine`.

        Its arguments are the workload's buffers in order, possibly with merged axes.
        """
