"""Dispatch each call of a graph to a specialization that is valid for its input shapes."""

import logging
import threading
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule

from loopwright.counters import increment_counters
from loopwright.torch_backend.native import Settings, describe_fallback
from loopwright.torch_backend.partition import Run, make_fallback
from loopwright.torch_backend.ranges import (
    NO_TRACED_SIZES,
    RangePlanner,
    Slot,
    TracedSizes,
    find_traced_sizes,
)
from loopwright.torch_backend.specialization import Specialization
from loopwright_runtime import UserError
from tir.ir.sizes import Symbol

MAX_SPECIALIZATIONS = 64
_MAX_CACHED_SHAPES = 1024
_TRACING_LOCK = threading.RLock()  # torch.export keeps global state.
_logger = logging.getLogger("loopwright")


class Dispatcher:
    """Dispatches each call of `graph` to a specialization, compiled on demand.

    `weights` holds the indices of the arguments to compile as constants, and `guarded` holds the
    indices of the arguments whose sizes and strides the caller keeps fixed. `traced_sizes` has
    the symbolic sizes. If `may_split` is false, an unsupported operator makes
    the whole graph fall back to eager PyTorch.
    """

    def __init__(
        self,
        graph: GraphModule,
        weights: frozenset[int],
        traced_sizes: TracedSizes,
        settings: Settings,
        may_split: bool = True,
        guarded: Collection[int] = (),
    ) -> None:
        self._graph, self._weights, self._settings = graph, weights, settings
        self._planner = RangePlanner(traced_sizes)
        self._may_split = may_split
        argument_count = len(graph.graph.find_nodes(op="placeholder"))
        self._varying = [index not in guarded for index in range(argument_count)]
        self._specializations: list[Specialization] = []
        self._fallbacks: dict[Hashable, Run] = {}
        self._cache: dict[Hashable, Run] = {}

    def dispatch_call(self, *args: Any) -> Any:
        key = tuple(map(_make_cache_key, compress(args, self._varying)))
        run = self._cache.get(key) or self._fallbacks.get(key)
        if run is None:
            run = self._find_function(key, args)
            try:
                return run(*args)
            except Exception:  # A fallback that invalid values caused must not be cached.
                self._fallbacks.pop(key, None)
                raise
        return run(*args)

    def _find_function(self, key: Hashable, args: Sequence[Any]) -> Run:
        """Return the function for `args`, and cache it under `key`."""
        try:
            if (run := self._match_specializations(args)) is None:
                with _TRACING_LOCK:
                    if len(self._specializations) + len(self._fallbacks) >= MAX_SPECIALIZATIONS:
                        reason = (
                            f"a graph has over {MAX_SPECIALIZATIONS} shapes; pad the inputs "
                            "to fewer distinct shapes"
                        )
                        return make_fallback(self._graph, reason)
                    run = self._match_specializations(args) or self._add_specialization(args)
        except Exception as error:  # Eager PyTorch runs the graph or raises its own error.
            fallback = self._fallbacks[key] = make_fallback(self._graph, describe_fallback(error))
            return fallback
        if len(self._cache) >= _MAX_CACHED_SHAPES:
            self._cache.clear()
        self._cache[key] = run
        return run

    def _match_specializations(self, args: Sequence[Any]) -> Run | None:
        matches = (item.bind_arguments(args) for item in reversed(self._specializations))
        return next(filter(None, matches), None)

    def _add_specialization(self, args: Sequence[Any]) -> Run:
        """Specialize the graph for ranges that include the sizes of `args`.

        If that fails, specialize the graph for the exact sizes of `args`.
        """
        symbols = self._planner.plan_symbols(args)
        try:
            specialization = self._specialize_graph(args, symbols)
            if symbols:
                specialization.compile_library(args)
        except Exception as error:
            if not symbols:
                raise
            if not self._planner.requires_variation:  # `dynamic=True` includes channel counts.
                self._planner.requires_variation = True
                return self._add_specialization(args)
            planner, self._planner = self._planner, RangePlanner(NO_TRACED_SIZES)
            try:
                specialization = self._specialize_graph(args, {})
            except Exception as static_error:
                if not isinstance(static_error, UserError):  # Invalid values may be the cause.
                    self._planner = planner
                raise
            _logger.warning(
                "loopwright compiles a graph for each shape separately: %s",
                describe_fallback(error),
            )
        self._specializations.append(specialization)
        run = specialization.bind_arguments(args)
        assert run is not None
        return run

    def _specialize_graph(
        self, args: Sequence[Any], symbols: Mapping[Slot, Symbol]
    ) -> Specialization:
        start = time.perf_counter()
        compile_partition = self._compile_partition if self._may_split else None
        try:
            return Specialization(
                self._graph,
                args,
                symbols,
                self._weights,
                self._varying,
                self._settings,
                compile_partition,
            )
        finally:
            increment_counters(compile_seconds=time.perf_counter() - start)

    def _compile_partition(self, graph: GraphModule, weights: frozenset[int]) -> Run:
        traced = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        sizes = find_traced_sizes(graph.graph, traced, weights)
        return Dispatcher(graph, weights, sizes, self._settings, may_split=False).dispatch_call


def _make_cache_key(arg: object) -> Hashable:
    if not isinstance(arg, torch.Tensor):
        return repr(arg)
    is_strided = arg.layout is torch.strided and not arg.is_nested
    return (arg.shape, arg.stride(), arg.dtype, arg.is_cpu) if is_strided else None
