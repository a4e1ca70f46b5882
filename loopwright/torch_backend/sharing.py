"""Make the libraries of one module share its packed weights and a thread pool.

Dynamo compiles each graph separately, so only the weights identify a graph's module.
"""

import threading
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

from loopwright_runtime import Model
from schedules.weight_layouts import WeightLayouts
from tir.linker.library import Library

WeightKeys = frozenset[Hashable]

_models: WeakKeyDictionary[Model, tuple[WeightKeys, WeightLayouts]] = WeakKeyDictionary()
_lock = threading.Lock()


def build_shared_model(
    build_library: Callable[[WeightLayouts], Library], threads: int, weight_keys: WeightKeys
) -> Model:
    """Build and load a library, sharing resources with the module's latest model, if any.

    `weight_keys` identifies each weight and its contents. One graph may use a subset of another
    graph's weights. A model with outdated weights is never used for sharing, since its memory would
    then stay allocated.
    """
    with _lock:
        sources = [
            (model, layouts)
            for model, (keys, layouts) in _models.items()
            if model.threads == threads and (keys <= weight_keys or weight_keys <= keys)
        ]
    source, layouts = sources[-1] if sources else (None, WeightLayouts())
    library = build_library(layouts)
    model = library.load(threads) if source is None else library.load(share_with=source)
    with _lock:
        _models[model] = weight_keys, layouts
    return model
