"""Load and validate a causal language model, as a float32 copy that tracing may modify."""

import copy
import itertools
import os
from typing import Any

import torch
import transformers

from loopwright_runtime import UserError
from relay_like.frontend.pytorch.export import summarize_error

# The names under which configurations store the number of positions.
_POSITION_COUNT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_MAX_LENGTH = 2048


def load_causal_model(model_or_name: object, max_length: int) -> Any:
    """Return `model_or_name` in float32 and evaluation mode, checked against `max_length`."""
    if isinstance(model_or_name, str | os.PathLike):
        model = _load_checkpoint(os.fspath(model_or_name), max_length)
    elif isinstance(model_or_name, transformers.PreTrainedModel):
        _check_config(model_or_name.config, type(model_or_name).__name__, max_length)
        model = _copy_as_float32(model_or_name)
    else:
        raise UserError(
            "from_transformers takes a transformers model, or the name or directory of a "
            f"checkpoint, not a {type(model_or_name).__name__}"
        )
    if not model.can_generate():
        raise _make_not_causal_error(type(model).__name__, "it has no language modeling head")
    if model.config._attn_implementation not in ("eager", "sdpa"):
        model.set_attn_implementation("eager")
    for module in model.modules():
        # This type changes its frequencies only past the model's positions, by a Python branch.
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"
    return model.eval()


def choose_max_length(config: Any) -> int:
    return min([_DEFAULT_MAX_LENGTH, *_get_position_counts(config).values()])


def _get_position_counts(config: Any) -> dict[str, int]:
    """Return each field of `config` that limits the number of positions."""
    text_config = config.get_text_config(decoder=True)
    values = {field: getattr(text_config, field, None) for field in _POSITION_COUNT_FIELDS}
    return {field: x for field, x in values.items() if isinstance(x, int) and x > 0}


def _load_checkpoint(name: str, max_length: int) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _check_config(config, repr(name), max_length)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot load the checkpoint {name!r}: {summarize_error(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise _make_not_causal_error(repr(name), f"it has no weight {missing[0]!r}")
    return model


def _make_not_causal_error(label: str, reason: str) -> UserError:
    return UserError(
        f"{label} is not a causal language model: {reason}. from_transformers takes the models of "
        "AutoModelForCausalLM; import another model with from_pytorch"
    )


def _check_config(config: Any, label: str, max_length: int) -> None:
    if config.is_encoder_decoder:
        raise _make_not_causal_error(label, "it has an encoder")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _make_not_causal_error(label, f"its type is {config.model_type!r}")
    is_masked_model = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    text_config = config.get_text_config(decoder=True)
    if (
        (is_masked_model and not getattr(config, "is_decoder", False))
        or getattr(text_config, "use_bidirectional_attention", False) in (True, "all")
        or getattr(text_config, "is_causal", True) is False
    ):
        raise _make_not_causal_error(label, "its attention is bidirectional")
    for field, position_count in _get_position_counts(config).items():
        if position_count < max_length:
            raise UserError(
                f"max_length={max_length} exceeds the {position_count} positions of {label} "
                f"({field}); set max_length to at most {position_count}"
            )


def _copy_as_float32(model: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy of `model` on the CPU, which shares the float32 parameters."""
    copies: dict[int, Any] = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta:
            raise UserError(f"the weight {name!r} is on the meta device; load the weights first")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        value = tensor.detach().to("cpu", dtype, copy=not is_parameter)
        copies[id(tensor)] = torch.nn.Parameter(value, False) if is_parameter else value
    return copy.deepcopy(model, copies)
