"""`from_transformers` on small random-weight models, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
import transformers

import relay_like
from loopwright_runtime import UserError
from schedules import Attention, Matmul
from tests.support.relay_like.graph_helpers import plan_program
from tests.support.tolerance import assert_close

PROMPT = np.random.default_rng(0).integers(3, 200, (1, 19))
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = {"sliding_window": 12, "num_hidden_layers": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "factor": 2.0,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}
FAMILIES = {
    "gpt2": {},
    "qwen2": GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "qwen3": GROUPED,
    "gemma": GROUPED | {"num_key_value_heads": 1},
    "gemma2": GROUPED | WINDOWED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": GROUPED | WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128},
}


def make_config(model_type, **options):
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 4096}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    defaults = sizes | counts | tokens | {"initializer_range": 0.2}
    return transformers.AutoConfig.for_model(model_type, **defaults | options)


def make_model(model_type, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(make_config(model_type, **options))
    for vector in (x for x in model.parameters() if x.ndim == 1):  # They start at 0 or 1.
        vector.data += 0.2 * torch.randn_like(vector)
    return model


def compute_logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.from_numpy(tokens)).logits[0].numpy()


def assert_greedy_tokens_match(compiled, model, count):
    tokens, logits = PROMPT, compiled.run({"input_ids": PROMPT})
    for _ in range(count - 1):
        token = logits[-1].argmax(-1, keepdims=True)
        tokens = np.concatenate([tokens, token], 1)
        logits += compiled.run({"input_ids": token})
    expected, actual = compute_logits(model, tokens)[-count:], np.concatenate(logits)
    np.testing.assert_array_equal(actual.argmax(-1), expected.argmax(-1))
    assert_close([actual], [expected])


@pytest.mark.parametrize("model_type", FAMILIES)
def test_greedy_tokens_match_pytorch(model_type):
    model = make_model(model_type, **FAMILIES[model_type])
    mod, params = relay_like.from_transformers(model, max_length=4096)
    workloads = [kernel.workload for kernel in plan_program(mod, params).kernels]
    attentions = [x for x in workloads if isinstance(x, Attention)]
    assert len(attentions) == model.config.num_hidden_layers
    assert all(x.band[1] is not None and not x.scores.operands for x in attentions)
    assert (attentions[0].band[0] is not None) == ("sliding_window" in FAMILIES[model_type])
    with relay_like.build(mod, params, threads=2).load(2) as compiled:
        assert_greedy_tokens_match(compiled, model, 100)


@pytest.fixture(scope="module")
def llama():
    """Return a bfloat16 model in training mode, a copy from before its import, and the import."""
    model = make_model("llama", **GROUPED, tie_word_embeddings=True).to(torch.bfloat16).train()
    original = copy.deepcopy(model)
    return model, original, relay_like.from_transformers(model, max_length=48)


def test_model_is_unchanged(llama):
    model, original, (_, params) = llama
    assert model.training and model.config == original.config
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert {x.dtype.name for x in params.values()} == {"float32"}
    assert [x.shape for x in params.values()].count((200, 64)) == 1


def test_cache_is_extended_in_place_and_only_the_last_row_follows(llama):
    program = plan_program(*llama[2])
    assert all(x.buffer is x.next_buffer for x in program.states)
    kernels = program.kernels
    assert not any("reduce" in kernel.operators for kernel in kernels)
    index = next(i for i, x in enumerate(kernels) if isinstance(x.workload, Attention))
    later = [x.workload for x in kernels[index:] if isinstance(x.workload, Matmul)]
    assert later and all(x.out.shape[-2] == 1 for x in later)


def test_exceeding_max_length_leaves_the_state_unchanged(llama):
    _, original, imported = llama
    model, tokens = copy.deepcopy(original).float(), np.tile(PROMPT, 3)[:, :48]
    with relay_like.build(*imported).load() as compiled:
        compiled.run({"input_ids": tokens[:, :38]})
        with pytest.raises(UserError, match="grow to 49 along cache_length, past its limit 48"):
            compiled.run({"input_ids": PROMPT[:, :11]})
        with pytest.raises(UserError, match="index"):
            compiled.run({"input_ids": np.array([[3, 200]])})
        actual = compiled.run({"input_ids": tokens[:, 38:]})
        assert_close(actual, [compute_logits(model, tokens)[-1:]])
        compiled.reset_state()
        assert_greedy_tokens_match(compiled, model, 5)


def test_int4_decoder_matches_the_host_on_arm(llama, board, tmp_path):
    mod, params = relay_like.quantize_weights(*llama[2], bits=4)
    chunks = [PROMPT[:, :1], PROMPT[:, 1:17], PROMPT[:, 17:18], PROMPT[:, 18:]]
    with relay_like.build(mod, params).load() as compiled:
        expected = [compiled.run({"input_ids": x})[0] for x in chunks]
    relay_like.build(mod, params, board.target, threads=2).export_library(tmp_path / "arm.so")
    actual = board.run_all([(tmp_path / "arm.so", {"input_ids": x}) for x in chunks])
    assert_close([logits for (logits,) in actual], expected)


def test_checkpoint_directory_loads_as_float32(llama, tmp_path):
    _, original, _ = llama
    original.save_pretrained(tmp_path)
    mod, params = relay_like.from_transformers(tmp_path, max_length=1)
    (actual,) = relay_like.evaluate(mod, params, {"input_ids": PROMPT[:, :1]})
    assert_close([actual], [compute_logits(copy.deepcopy(original).float(), PROMPT[:, :1])])


@pytest.mark.parametrize(
    ("make_argument", "max_length", "message"),
    [
        (lambda: make_model("gpt2"), 4097, "max_length=4097 exceeds the 4096 positions"),
        (lambda: make_model("gpt2"), 0, "max_length must be a positive integer"),
        (lambda: make_model("bert"), 8, "not a causal language model: its attention is bidir"),
        (lambda: transformers.AutoModel.from_config(make_config("gpt2")), 8, "no language mod"),
        (lambda: make_model("mamba"), 8, "supports only keys and values"),
        (lambda: torch.nn.Linear(2, 2), 8, "not a Linear"),
    ],
)
def test_invalid_model_is_rejected(make_argument, max_length, message):
    with pytest.raises(UserError, match=message):
        relay_like.from_transformers(make_argument(), max_length)


def test_invalid_checkpoint_is_rejected(tmp_path):
    with pytest.raises(UserError, match="cannot load the checkpoint"):
        relay_like.from_transformers(tmp_path)
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal language model: it has an encoder"):
        relay_like.from_transformers(tmp_path)


@pytest.mark.parametrize("option", [{"use_bidirectional_attention": True}, {"is_causal": False}])
def test_decoder_with_bidirectional_attention_is_rejected(option):
    with pytest.raises(UserError, match="its attention is bidirectional"):
        relay_like.from_transformers(make_model("gemma3_text", **GROUPED, **option), max_length=32)
