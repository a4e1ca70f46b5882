"""Record which instruction of each module last accessed each element of a memory."""

from collections.abc import Iterator

import numpy as np

from loopwright_runtime.arrays import Array


class AccessLog:
    """The last reader and writer, in each module, of each of `size` elements."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._positions: dict[tuple[int, bool], Array] = {}  # keyed by module and is_write

    def find_conflicts(
        self, module: int, elements: "Array | slice", is_write: bool
    ) -> Iterator[tuple[int, int]]:
        """Yield each other module with its last instruction that conflicts with this access."""
        for (other, was_write), positions in self._positions.items():
            if other != module and (is_write or was_write):
                yield other, int(positions[elements].max(initial=-1))

    def record_access(
        self, module: int, elements: "Array | slice", is_write: bool, position: int
    ) -> None:
        if (module, is_write) not in self._positions:
            self._positions[module, is_write] = np.full(self._size, -1, np.int32)
        self._positions[module, is_write][elements] = position
