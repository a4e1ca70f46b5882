"""Write each engine's files for one checkpoint, and PyTorch's logits for a fixed text."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

TOKEN_COUNT, MAX_LENGTH = 128, 512


@dataclass(frozen=True)
class Artifacts:
    """The files in `directory` that are derived from the checkpoint `model_name`."""

    directory: Path
    model_name: str

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{Path(self.model_name).name}-{suffix}"

    def get_model_path(self, engine: str, bits: int, thread_count: int) -> Path:
        suffixes = {"loopwright": f"-{thread_count}t.so", "llama_cpp": ".gguf", "genai": "-genai"}
        return self.get_path(f"{bits}{suffixes[engine]}")

    def load_checkpoint(self) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.model_name, dtype="float32").eval()


def write_reference(artifacts: Artifacts) -> None:
    """Write the tokens, the logits of the decoded positions, and the cache's bytes per token."""
    import torch
    from transformers import AutoTokenizer

    text = " ".join(topics["objects"].split())
    tokens = AutoTokenizer.from_pretrained(artifacts.model_name)(text).input_ids[: 2 * TOKEN_COUNT]
    with torch.no_grad():
        result = artifacts.load_checkpoint()(torch.tensor([tokens]), use_cache=True)
    layers = next(x for x in result.values() if hasattr(x, "layers")).layers
    np.savez(
        artifacts.get_path("reference.npz"),
        tokens=tokens,
        logits=result.logits[0, TOKEN_COUNT:].numpy(),
        token_bytes=sum(x.keys.nbytes + x.values.nbytes for x in layers) // len(tokens),
    )


def write_libraries(artifacts: Artifacts, widths: Sequence[int], threads: Sequence[int]) -> None:
    import relay_like

    imported = relay_like.from_transformers(artifacts.model_name, max_length=MAX_LENGTH)
    for bits in widths:
        mod, params = imported if bits == 32 else relay_like.quantize_weights(*imported, bits=bits)
        for thread_count in threads:
            path = artifacts.get_model_path("loopwright", bits, thread_count)
            relay_like.build(mod, params, threads=thread_count).export_library(path)


def write_gguf_files(artifacts: Artifacts, widths: Sequence[int], threads: Sequence[int]) -> None:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    if not (source := artifacts.get_model_path("llama_cpp", 32, 1)).exists():
        _convert_to_gguf(artifacts.load_checkpoint(), source)
    for bits in widths:
        if not (path := artifacts.get_model_path("llama_cpp", bits, 1)).exists():
            options = api.llama_model_quantize_default_params()
            options.ftype = {8: api.LLAMA_FTYPE_MOSTLY_Q8_0, 4: api.LLAMA_FTYPE_MOSTLY_Q4_0}[bits]
            api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))


def _convert_to_gguf(model: Any, path: Path) -> None:
    """Write `model`, which must have the Llama architecture, in float32."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(tensor_names.get_name(name, (".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_genai_models(artifacts: Artifacts, widths: Sequence[int], threads: Sequence[int]) -> None:
    """Run ONNX Runtime GenAI's builder with its defaults, and only the last token's logits."""
    from transformers.utils import cached_file

    source = str(Path(cached_file(artifacts.model_name, "config.json") or "").parent)
    for bits in widths:
        path = artifacts.get_model_path("genai", bits, 1)
        if not (path / "genai_config.json").exists():
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            command += ["-p", "fp32" if bits == 32 else f"int{bits}", "-i", source, "-o", str(path)]
            command += ["-c", str(artifacts.get_path("genai-cache"))]
            command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
            subprocess.run(command, check=True, capture_output=True)


WRITERS = {
    "loopwright": write_libraries,
    "llama_cpp": write_gguf_files,
    "genai": write_genai_models,
}
