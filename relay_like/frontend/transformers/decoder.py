"""Export one step of a causal language model, with its key-value cache as state."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from loopwright_runtime import UserError
from relay_like.frontend.pytorch import from_pytorch
from relay_like.frontend.pytorch.export import summarize_error
from relay_like.frontend.transformers.row_slices import hoist_row_slices
from relay_like.ir.expr import Array, Module
from relay_like.state import make_stateful
from tir import Dim

TYPICAL_TOKEN_COUNT, TYPICAL_CACHE_LENGTH = 64, 128
_TRACED_TOKEN_COUNT, _TRACED_CACHE_LENGTH = 3, 5

type Tensors = Sequence[torch.Tensor]


class _FullLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A cache layer that keeps every token. The attention mask implements a sliding window."""

    def get_seq_length(self) -> int:
        # The base class tests for an empty cache, which would be a guard on the length.
        return 0 if self.keys is None else self.keys.shape[-2]


class _DecoderStep(torch.nn.Module):
    """Maps `input_ids` and the cache to the last token's logits and the extended cache.

    `keys` and `values` are empty, or have a tensor for each layer in `cached_layers`.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.cached_layers = model, list[int]()

    def forward(
        self, input_ids: torch.Tensor, keys: Tensors, values: Tensors
    ) -> tuple[torch.Tensor, Tensors, Tensors]:
        cache: Any = transformers.DynamicCache(config=self.model.config)
        for index, layer in enumerate(cache.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                cache.layers[index] = _FullLayer()  # type: ignore[no-untyped-call]
            elif not isinstance(layer, DummyLayer):
                raise UserError(
                    f"layer {index} of {type(self.model).__name__} has a cache of type "
                    f"{type(layer).__name__}; from_transformers supports only keys and values"
                )
        for index, key, value in zip(self.cached_layers, keys, values, strict=False):
            layer = cache.layers[index]
            layer.keys, layer.values, layer.is_initialized = key, value, True
        options = {"cache": cache, "use_cache": True, "return_dict": True}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = 1
        # Some rotary embeddings overwrite their frequencies in each call, which is not state.
        scratch = {n: x.clone() for n, x in self.model.named_buffers() if n.endswith("inv_freq")}
        options["input_ids"] = input_ids
        result = torch.func.functional_call(self.model, scratch, (), options, tie_weights=False)
        logits = result.logits[:, -1]
        layers = {i: x for i, x in enumerate(cache.layers) if getattr(x, "keys", None) is not None}
        if not keys:
            self.cached_layers = list(layers)
        return logits, [x.keys for x in layers.values()], [x.values for x in layers.values()]


def import_decoder(model: Any, max_length: int) -> tuple[Module, dict[str, Array]]:
    """Import `model`, whose state is the keys and values of up to `max_length` tokens."""
    step, label = _DecoderStep(model).eval(), type(model).__name__
    # Special tokens are at the ends of a vocabulary, and a padding token causes a warning.
    token = model.get_input_embeddings().weight.shape[0] // 2
    try:
        with torch.no_grad():
            _, keys, values = step(
                torch.full((1, min(_TRACED_CACHE_LENGTH, max_length)), token), [], []
            )
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{label} does not run with a cache: {summarize_error(error)}") from error
    if not keys:
        raise UserError(f"{label} stores no keys and values in its cache; use from_pytorch")
    token_count = Dim(1, max_length, min(TYPICAL_TOKEN_COUNT, max_length), "token_count")
    cache_length = Dim(0, max_length, min(TYPICAL_CACHE_LENGTH, max_length), "cache_length")
    cache_shapes = [{2: cache_length}] * len(keys)
    mod, params = from_pytorch(
        step,
        (torch.full((1, min(_TRACED_TOKEN_COUNT, max_length)), token), keys, values),
        dynamic_shapes=({1: token_count}, cache_shapes, cache_shapes),
    )
    state_names = [x.name for x in mod.main.params[1 : 1 + 2 * len(keys)]]
    pairs = {name: f"next_{name}" for name in state_names}
    mod = Module(replace(mod.main, output_names=("logits", *pairs.values())))
    return hoist_row_slices(make_stateful(mod, pairs)), params
