"""Lay out the constants and packed weights of a library, and pack them."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.cpu import count_usable_cores
from relay_like.backend.memory import align_size
from relay_like.backend.program.kernel import Buffer, Kernel, Location
from relay_like.ir.expr import Array
from tir import CompiledKernel, sizes
from tir.target import CACHE_LINE
from tir.workers import run_jobs

MAX_PACKING_THREADS = 8


class _PackingJob(NamedTuple):
    """The code of a kernel's `variants`, and the locations of the `inputs` that they pack."""

    variants: tuple[CompiledKernel, ...]
    inputs: tuple[Location | None, ...]

    @staticmethod
    def from_kernel(kernel: Kernel, variants: Sequence[CompiledKernel]) -> _PackingJob:
        packed_inputs = {index for code in variants for index in code.pack_inputs}
        inputs = (x if index in packed_inputs else None for index, x in enumerate(kernel.inputs))
        return _PackingJob(tuple(variants), tuple(inputs))

    def run_pack(self, code: CompiledKernel, buffers: Sequence[Array]) -> None:
        code.run_pack(
            [None if x is None else _get_constant_memory(x) for x in self.inputs], buffers
        )

    def identify_buffers(self, code: CompiledKernel) -> list[Hashable]:
        """Return a key for each packed buffer of `code`. Variants share keys for equal contents."""
        if len(self.variants) == 1:
            return [(self, index) for index in range(len(code.packed))]
        buffers = [_allocate_aligned_bytes(packed.bytes) for packed in code.packed]
        self.run_pack(code, buffers)
        return [(self, hashlib.sha256(buffer.data).digest()) for buffer in buffers]


class WeightSection:
    """The deduplicated constants and packed weights, in run-time access order."""

    def __init__(
        self,
        steps: Sequence[tuple[Kernel, Sequence[CompiledKernel]]],
        initial_states: Sequence[Buffer] = (),
    ) -> None:
        """Assign offsets for `initial_states` and `steps`, which pair kernels with their code."""
        self._jobs = {kernel: _PackingJob.from_kernel(kernel, codes) for kernel, codes in steps}
        self._packed_keys = {
            job: {code: job.identify_buffers(code) for code in job.variants}
            for job in dict.fromkeys(self._jobs.values())
        }
        hot: dict[Hashable, int] = {}
        cold: dict[Hashable, int] = {}
        constants = {}
        for buffer in initial_states:
            constants[buffer], cold[buffer] = np.asarray(buffer.value), buffer.nbytes
        for kernel, job in self._jobs.items():
            for code, keys in self._packed_keys[job].items():
                for index, location in enumerate(kernel.inputs):
                    if location.buffer.value is not None and index in code.run_inputs:
                        constants[location.buffer] = location.buffer.value
                        hot[location.buffer] = location.buffer.nbytes
                for key, packed in zip(keys, code.packed, strict=True):
                    (cold if packed.is_cold else hot)[key] = packed.bytes
        cold = {key: size for key, size in cold.items() if key not in hot}
        self.offsets: dict[Hashable, int] = {}
        total = 0
        for key, size in (hot | cold).items():
            self.offsets[key], total = total, total + align_size(size)
        self.cold_bytes = sum(map(align_size, cold.values()))
        self.bytes = _allocate_aligned_bytes(total)
        for buffer, value in constants.items():
            np.ndarray(value.shape, value.dtype, self.bytes, self.offsets[buffer])[...] = value

    def get_packed_offsets(self, kernel: Kernel, code: CompiledKernel) -> list[int]:
        """Return the byte offset of each packed buffer of the variant `code` of `kernel`."""
        return [self.offsets[key] for key in self._packed_keys[self._jobs[kernel]][code]]

    def pack_weights(self, report_progress: Callable[[int], None]) -> None:
        """Fill the packed buffers in parallel, once for all kernels that share them."""
        jobs = list(self._packed_keys)
        worker_count = min(count_usable_cores(), MAX_PACKING_THREADS, len(jobs)) - 1
        with closing(run_jobs(self._run_job, jobs, worker_count, use_threads=True)) as packing:
            for done, _ in enumerate(packing, len(self._jobs) - len(jobs) + 1):
                report_progress(done)

    def _run_job(self, job: _PackingJob) -> None:
        filled: set[Hashable] = set()
        for code, keys in self._packed_keys[job].items():
            if not filled.issuperset(keys):
                job.run_pack(code, [self.bytes[self.offsets[key] :] for key in keys])
                filled.update(keys)


def _allocate_aligned_bytes(byte_count: int) -> Array:
    """Return `byte_count` zero bytes that start on a cache line."""
    try:
        memory = np.zeros(byte_count + CACHE_LINE, np.uint8)
    except MemoryError:
        raise UserError(
            f"the weights need {byte_count >> 20} MB, which exceeds the available memory"
        ) from None
    return memory[-memory.ctypes.data % CACHE_LINE :][:byte_count]


def _get_constant_memory(location: Location) -> Array:
    """Return the dense memory of the constant at `location`, starting at its offset."""
    assert location.buffer.value is not None
    offset = sizes.to_static(location.layout.offset, "the offset of a packed constant")
    return np.ravel(location.buffer.value)[offset:]
