"""The kernel program IR: an immutable tree of kernel calls on strided views of buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.backend.program.printer import format_program
from relay_like.backend.program.steps import Step, list_kernels, rewrite_steps
from relay_like.ir.expr import Call, Module
from tir.ir.layout import Layout, Shape


@dataclass(frozen=True)
class FusionRejection:
    """The reason that the result of `call` is stored instead of fused into its consumer."""

    call: Call
    reason: str

    def __str__(self) -> str:
        return f"{self.call.op.name} ({', '.join(self.call.sources)}): {self.reason}"


@dataclass(frozen=True, eq=False)
class StateStorage:
    """The buffers of a state's current and next values, with the dense strides of `shape`."""

    buffer: Buffer
    next_buffer: Buffer
    shape: tuple[int, ...]

    @property
    def is_in_place(self) -> bool:
        return self.buffer is self.next_buffer

    def make_location(self, buffer: Buffer, shape: Shape) -> Location:
        """Return the location of a value with `shape` in `buffer`, which is one of the two."""
        return Location(buffer, Layout(shape, Layout.dense(self.shape).strides))


@dataclass(frozen=True, eq=False)
class Program:
    """The `steps` that compute the optimized graph `mod`, in execution order.

    `inputs` and `outputs` have one dense buffer for each parameter and output of `mod`, and
    `states` has the storage of each of its states. `refusals` lists the fusions that were rejected.
    """

    mod: Module
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    refusals: tuple[FusionRejection, ...] = ()
    states: tuple[StateStorage, ...] = ()

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels in program order, including those in branches and loops."""
        return list_kernels(self.steps)

    def replace_kernels(self, replacements: Mapping[Kernel, Kernel | None]) -> Program:
        """Return this program with each key of `replacements` replaced, or deleted for None."""
        steps = rewrite_steps(
            self.steps, lambda x: replacements.get(x, x) if isinstance(x, Kernel) else x
        )
        return replace(self, steps=steps)

    def __str__(self) -> str:
        main = self.mod.main
        names = (*(param.name for param in main.params), *main.output_names)
        interface = dict(zip(self.inputs + self.outputs, names, strict=True))
        for state, storage in zip(main.states, self.states, strict=True):
            interface |= dict.fromkeys((storage.buffer, storage.next_buffer), state.var.name)
        return format_program(interface, self.steps)
