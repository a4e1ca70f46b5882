"""Recover the process's original affinity mask after an OpenMP runtime has narrowed it.

With OMP_PROC_BIND, loading an OpenMP runtime (as importing torch or sklearn does) binds the calling
thread to OpenMP's first place, and every thread and process that it starts inherits that mask.
Linux keeps no copy of the earlier mask, but OpenMP's places are drawn from it.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_OPENMP_PATH = re.compile(rb" (/(?:.*/)?lib[gi]?omp5?(?:-\w+)?\.so[.\d]*)$", re.MULTILINE)


def get_process_affinity() -> set[int]:
    """Return the calling thread's affinity mask, undoing any binding by OpenMP.

    If the mask equals the first OpenMP place, return the cores of all OpenMP places.
    """
    mask = os.sched_getaffinity(0)
    if any(name in os.environ for name in _BINDING_VARIABLES):
        # A runtime that was loaded later has divided the first place of an earlier one.
        for cores, first_place in sorted(_list_openmp_bindings(), key=lambda pair: len(pair[0])):
            if mask == first_place:
                mask = cores
    return mask


@contextmanager
def use_process_affinity() -> Iterator[None]:
    """Make threads and processes started in this block inherit `get_process_affinity()`."""
    thread_mask, process_mask = os.sched_getaffinity(0), get_process_affinity()
    if thread_mask == process_mask:
        yield
        return
    try:
        os.sched_setaffinity(0, process_mask)
        yield
    finally:
        os.sched_setaffinity(0, thread_mask)


def _list_openmp_bindings() -> list[tuple[set[int], set[int]]]:
    """Return (cores of all places, cores of the first place) for each loaded OpenMP runtime."""
    bindings = []
    for path in set(_OPENMP_PATH.findall(Path("/proc/self/maps").read_bytes())):
        with suppress(OSError, AttributeError):  # It is not loaded, or predates OpenMP 4.5.
            runtime = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            places = [
                _get_place_cores(runtime, index) for index in range(runtime.omp_get_num_places())
            ]
            cores = set[int]().union(*places)
            # GOMP_CPU_AFFINITY may list more cores than the mask had.
            if 0 < len(cores) <= runtime.omp_get_num_procs():
                bindings.append((cores, places[0]))
    return bindings


def _get_place_cores(runtime: ctypes.CDLL, index: int) -> set[int]:
    cores = (ctypes.c_int * runtime.omp_get_place_num_procs(index))()
    runtime.omp_get_place_proc_ids(index, cores)
    return set(cores)
