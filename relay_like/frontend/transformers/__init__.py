"""The importer of Hugging Face causal language models. It imports transformers on first use."""

import gc
import importlib.util

from loopwright_runtime import UserError
from relay_like.ir.expr import Array, Module
from tir.ir.dtypes import is_integral


def from_transformers(
    model_or_name: object, max_length: int | None = None
) -> tuple[Module, dict[str, Array]]:
    """Import a causal language model as a stateful module and its float32 weights.

    `model_or_name` is a transformers model, which is not modified, or the name or directory of a
    checkpoint. A run appends the tokens `input_ids`, of shape (1, n), to the key-value cache, and
    returns `logits` for the last token. The cache holds up to `max_length` tokens: by default 2048,
    or the number of positions that the model has if that is smaller.
    """
    if max_length is not None and (not is_integral(max_length) or max_length < 1):
        raise UserError(f"max_length must be a positive integer, got {max_length!r}")
    if importlib.util.find_spec("transformers") is None or not importlib.util.find_spec("torch"):
        raise UserError(
            "importing a language model needs torch and transformers: in a clone, "
            "pip install '.[transformers]'"
        )
    from relay_like.frontend.transformers.checkpoint import choose_max_length, load_causal_model
    from relay_like.frontend.transformers.decoder import import_decoder

    model = load_causal_model(model_or_name, int(max_length or 1))
    imported = import_decoder(model, int(max_length or choose_max_length(model.config)))
    del model
    gc.collect()  # The trace's reference cycles hold a copy of the weights.
    return imported
