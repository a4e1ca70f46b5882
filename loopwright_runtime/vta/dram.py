"""The simulated DRAM: separate allocations in one address space."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from loopwright_runtime.arrays import Array
from loopwright_runtime.vta.errors import SimulationError

ALIGNMENT = 4096  # a multiple of every element size


@dataclass(frozen=True, eq=False)
class Allocation:
    """The uint8 array `data`, which the accelerator accesses from the byte `address`."""

    address: int
    data: Array


class Dram:
    def __init__(self) -> None:
        self._allocations: list[Allocation] = []  # by address

    def allocate(self, byte_count: int, address: int | None = None) -> Allocation:
        """Return `byte_count` zero bytes at `address`, by default after the last allocation."""
        last = self._allocations[-1] if self._allocations else None
        end = 0 if last is None else last.address + last.data.size
        if address is None:
            address = (end // ALIGNMENT + 2) * ALIGNMENT  # with an unmapped page before it
        elif address < end:
            raise SimulationError(f"address={address} must be past the last allocation, at {end}")
        self._allocations.append(Allocation(address, np.zeros(byte_count, np.uint8)))
        return self._allocations[-1]

    def find_allocation(self, address: int, byte_count: int) -> Allocation:
        """Return the allocation that contains `byte_count` bytes from `address`."""
        index = bisect_right(self._allocations, address, key=lambda x: x.address) - 1
        if index >= 0:
            allocation = self._allocations[index]
            if address + byte_count <= allocation.address + allocation.data.size:
                return allocation
        raise SimulationError(
            f"bad access: the DRAM bytes {address:#x} to {address + byte_count - 1:#x} are not "
            "inside one allocation"
        )
