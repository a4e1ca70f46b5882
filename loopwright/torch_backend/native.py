"""Compile a program into one library per set of weights."""

import ctypes
import gc
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

import relay_like
from loopwright.counters import increment_counters
from loopwright.torch_backend.mutations import find_donated_inputs, write_values
from loopwright.torch_backend.partition import make_fallback
from loopwright.torch_backend.results import ResultLayouts
from loopwright.torch_backend.sharing import build_shared_model
from loopwright.torch_backend.weights import Snapshot, copy_weight
from loopwright_runtime import Model, UserError
from loopwright_runtime.cpu import count_usable_cores
from relay_like.frontend.pytorch.converter import view_as_array
from relay_like.frontend.pytorch.graph_importer import import_program
from relay_like.frontend.pytorch.guards import Shapes
from schedules.weight_layouts import WeightLayouts
from tir.linker.library import Library

MIN_RECLAIMED_BYTES = 1 << 24  # Smaller weights do not justify a garbage collection.
MAX_WASTED_BUILDS = 3  # Consecutive single-use builds before changing weights become inputs.


@dataclass(frozen=True)
class Settings:
    """The options that `torch.compile(options=...)` accepts."""

    threads: int | None = None
    tuning_log: str | None = None
    precision: str = "fp32"
    disabled_passes: Sequence[str] = ()


@dataclass
class _CachedModel:
    model: Model
    input_indices: list[int]  # of the tensors that are not packed into `model`
    digests: list[int]  # of the weights that are
    snapshot: Snapshot | None = None  # the latest snapshot with those digests
    owners: Sequence[weakref.ref[torch.UntypedStorage]] = ()
    has_run: bool = False


class NativeProgram:
    """Caches one library per set of weights, since Dynamo shares a graph among module instances."""

    def __init__(
        self,
        program: ExportedProgram,
        shapes: Shapes,
        eager: Callable[..., Any],
        weights: frozenset[int],
        mutated: Sequence[int],
        settings: Settings,
    ) -> None:
        self._mod, self._constants = import_program(program, shapes)
        self._names = [param.name for param in self._mod.main.params[: len(shapes)]]
        self.output_shapes = [output.shape for output in self._mod.main.outputs]
        self._eager, self._settings = eager, settings
        self._weights, self._mutated = sorted(weights), sorted(mutated)
        self._dtypes = [getattr(torch, output.dtype) for output in self._mod.main.outputs]
        self._donated = find_donated_inputs(self._mod, self._mutated)
        self._cache: dict[tuple[int, ...], _CachedModel] = {}
        self._latest_digests: list[int] = []
        self._builds_since_hit = 0
        self._failure: str | None = None
        self._lock = threading.Lock()

    def compile_model(self, tensors: Sequence[Tensor]) -> None:
        with self._lock:
            self._get_model(tensors)

    def run(
        self, results: ResultLayouts, output_shapes: Sequence[Sequence[int]], *tensors: Tensor
    ) -> Any:
        with self._lock:
            if self._failure is None:
                try:
                    cached = self._get_model(tensors)
                    if cached.has_run:
                        self._builds_since_hit = 0
                        increment_counters(cache_hits=1)
                    cached.has_run = True
                except Exception as error:
                    self._failure = describe_fallback(error)
        if self._failure is not None:
            return make_fallback(self._eager, self._failure)(*tensors)
        inputs = [_make_dense(tensors[index]) for index in cached.input_indices]
        # PyTorch must own the memory, or the caller could not resize a result.
        outputs = [
            tensors[index]
            if index is not None and _is_dense(tensors[index])
            else torch.empty(shape, dtype=dtype, device="cpu")
            for index, shape, dtype in zip(self._donated, output_shapes, self._dtypes, strict=True)
        ]
        start = time.perf_counter()
        try:
            output_addresses = list(map(Tensor.data_ptr, outputs))  # It ends copy-on-write sharing.
            input_addresses = list(map(Tensor.const_data_ptr, inputs))
            cached.model.run_in_memory(input_addresses, map(Tensor.size, inputs), output_addresses)
        except UserError as error:  # An invalid index or divisor: PyTorch raises its own error.
            return make_fallback(self._eager, describe_fallback(error))(*tensors)
        increment_counters(run_seconds=time.perf_counter() - start)
        if self._mutated:
            write_values([tensors[k] for k in self._mutated], outputs[-len(self._mutated) :])
        return results.apply_layouts(tensors, results.insert_constants(outputs), are_new=True)

    def _get_model(self, tensors: Sequence[Tensor]) -> _CachedModel:
        """Return the model for the current weights in `tensors`, rebuilding if they changed."""
        weights = [tensors[index] for index in self._weights]
        key = tuple(map(id, weights))
        cached = self._cache.get(key)
        snapshot = cached.snapshot if cached else None
        if snapshot is None or not snapshot.is_current(weights):
            snapshot = Snapshot(weights)
        if cached and cached.digests == snapshot.digests:
            if cached.snapshot is not snapshot:
                cached.snapshot, cached.owners = snapshot, self._evict_when_freed(key, weights)
            return cached
        self._cache.pop(key, None)
        if self._builds_since_hit - len(self._cache) >= MAX_WASTED_BUILDS:
            compared = zip(self._weights, snapshot.digests, self._latest_digests, strict=True)
            unchanged = [index for index, new, old in compared if new == old]
            self._weights = unchanged if unchanged != self._weights else []
            self._cache.clear()
            self._builds_since_hit = 0
            return self._get_model(tensors)
        cached = self._cache[key] = self._build_model(weights)
        if sum(weight.nbytes for weight in weights) >= MIN_RECLAIMED_BYTES:
            gc.collect()  # Reference cycles hold the build's copies of the weights.
            ctypes.CDLL(None).malloc_trim(0)
        cached.owners, self._latest_digests = self._evict_when_freed(key, weights), cached.digests
        self._builds_since_hit += 1
        return cached

    def _evict_when_freed(
        self, key: tuple[int, ...], weights: Sequence[Tensor]
    ) -> list[weakref.ref[torch.UntypedStorage]]:
        """Return weak references that evict `key` from the cache when any of `weights` is freed.

        The references point to the storages, because `torch.utils.swap_tensors` rejects a weakly
        referenced tensor.
        """
        table = self._cache
        return [weakref.ref(w.untyped_storage(), lambda _: table.pop(key, None)) for w in weights]

    def _build_model(self, weights: Sequence[Tensor]) -> _CachedModel:
        def count_kernels(step: str, done: int, total: int) -> None:
            if step == "cache":
                increment_counters(kernels_from_disk=done, kernels_compiled=total - done)

        start, settings = time.perf_counter(), self._settings
        threads = settings.threads or min(torch.get_num_threads(), count_usable_cores())
        copies = dict(zip(self._weights, map(copy_weight, weights), strict=True))
        params = {self._names[index]: view_as_array(copy) for index, (copy, _) in copies.items()}

        def build_library(weight_layouts: WeightLayouts) -> Library:
            return relay_like.build(
                self._mod,
                self._constants | params,
                tuning_log=settings.tuning_log,
                precision=settings.precision,
                disabled_passes=settings.disabled_passes,
                threads=threads,
                progress=count_kernels,
                weight_layouts=weight_layouts,
            )

        digests = [digest for _, digest in copies.values()]
        weight_keys = frozenset(zip(map(id, weights), digests, strict=True))
        # Without weights, only the versions of one graph, which have one `settings`, are related.
        model = build_shared_model(build_library, threads, weight_keys or frozenset([id(settings)]))
        increment_counters(compilations=1, compile_seconds=time.perf_counter() - start)
        return _CachedModel(model, [k for k in range(len(self._names)) if k not in copies], digests)


def describe_fallback(error: Exception) -> str:
    """Return a one-line fallback reason for `error`."""
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg()


def _make_dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else tensor.detach().resolve_neg().contiguous()
