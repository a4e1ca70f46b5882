"""The exception for an instruction stream that the simulator rejects."""

from loopwright_runtime.errors import UserError


class SimulationError(UserError):
    """A stream that would hang, race, or access invalid memory on the hardware."""
