"""Load each engine behind one interface, and time it."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.decoder.artifacts import MAX_LENGTH, TOKEN_COUNT, Artifacts


class Decoder(NamedTuple):
    reset_state: Callable[[], None]
    append_tokens: Callable[[np.ndarray], np.ndarray]  # returns the last token's logits


def load_loopwright(path: Path, thread_count: int) -> Decoder:
    import loopwright_runtime

    model = loopwright_runtime.load(path, thread_count)
    return Decoder(model.reset_state, lambda tokens: model.run({"input_ids": tokens[None]})[0][0])


def load_llama_cpp(path: Path, thread_count: int) -> Decoder:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    options = api.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = MAX_LENGTH, *[thread_count] * 2
    context = api.llama_init_from_model(model, options)
    vocabulary_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def append_tokens(tokens: np.ndarray) -> np.ndarray:
        batch = (api.llama_token * len(tokens))(*tokens.tolist())
        if api.llama_decode(context, api.llama_batch_get_one(batch, len(tokens))):
            raise RuntimeError(f"llama_decode failed for {len(tokens)} tokens")
        logits = api.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (vocabulary_size,)).copy()

    return Decoder(
        lambda: api.llama_memory_clear(api.llama_get_memory(context), True), append_tokens
    )


def load_genai(path: Path, thread_count: int) -> Decoder:
    import onnxruntime_genai as api

    config = api.Config(str(path))
    session_options = {"intra_op_num_threads": thread_count}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    model = api.Model(config)
    options = api.GeneratorParams(model)
    options.set_search_options(max_length=MAX_LENGTH)
    generator: Any = None

    def reset_state() -> None:
        nonlocal generator
        generator = api.Generator(model, options)

    def append_tokens(tokens: np.ndarray) -> np.ndarray:
        generator.append_tokens(tokens.astype(np.int32))
        return np.ravel(generator.get_logits())

    return Decoder(reset_state, append_tokens)


LOADERS = {"loopwright": load_loopwright, "llama_cpp": load_llama_cpp, "genai": load_genai}


def compute_kl_divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    p, q = (x - np.logaddexp.reduce(x.astype(float), -1, keepdims=True) for x in (expected, actual))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def measure_engine(
    artifacts: Artifacts, engine: str, bits: int, thread_count: int, round_count: int
) -> dict[str, float]:
    """Return the best tokens a second of `round_count` rounds, the error, and the sizes."""
    reference = np.load(artifacts.get_path("reference.npz"))
    tokens, path = reference["tokens"], artifacts.get_model_path(engine, bits, thread_count)
    reset_state, append_tokens = LOADERS[engine](path, thread_count)
    prefill_seconds, decode_seconds = [], []
    for _ in range(round_count):
        reset_state()
        start = time.perf_counter()
        append_tokens(tokens[:TOKEN_COUNT])
        prefill_end = time.perf_counter()
        logits = [append_tokens(token) for token in tokens[TOKEN_COUNT:, None]]
        prefill_seconds.append(prefill_end - start)
        decode_seconds.append(time.perf_counter() - prefill_end)
    files = path.glob("*.onnx*") if path.is_dir() else [path]
    return {
        "prefill": TOKEN_COUNT / min(prefill_seconds),
        "decode": TOKEN_COUNT / min(decode_seconds),
        "kl_divergence": compute_kl_divergence(reference["logits"], np.stack(logits)),
        "file_bytes": sum(file.stat().st_size for file in files),
        "cache_bytes": 1.5 * TOKEN_COUNT * int(reference["token_bytes"]),
    }
