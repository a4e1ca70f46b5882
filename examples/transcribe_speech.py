"""Compile Whisper with its mel front end, and transcribe a WAV file.

    pip install '.[transformers]' scipy
    python examples/transcribe_speech.py speech.wav --weights int8

The first run downloads Whisper-tiny (151 MB) from Hugging Face. There are two libraries. The
encoder maps a window of 30 s to the keys and values of cross-attention. The decoder holds those as
state, beside its self-attention cache, and runs one token at a time. Decoding is greedy.
"""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch.nn.functional import scaled_dot_product_attention

import relay_like
from relay_like.ir.expr import Module
from relay_like.state import make_stateful

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000


def read_samples(path: Path, sample_rate: int) -> np.ndarray:
    """Return the WAV file at `path` as mono float32 samples in -1..1, at `sample_rate`."""
    try:
        # A file that was written to a pipe has a wrong length in its header, which is harmless.
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            file_rate, data = wavfile.read(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # scipy raises several types for a corrupt header
        raise ValueError(
            f"{path} is not a WAV file of integer or float samples ({error}); "
            "convert it with: ffmpeg -i INPUT output.wav"
        ) from error
    if not MIN_SAMPLE_RATE <= file_rate <= MAX_SAMPLE_RATE:
        raise ValueError(
            f"{path} has the sample rate {file_rate}, outside {MIN_SAMPLE_RATE}..{MAX_SAMPLE_RATE}"
        )
    if not data.size:
        raise ValueError(f"{path} has no samples")
    samples = data.reshape(len(data), -1).mean(axis=1, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} has samples that are NaN or infinite")
    if data.dtype.kind != "f":
        samples = samples / 2 ** (8 * data.itemsize - 1) - (data.dtype.kind == "u")
    return resample_poly(samples, sample_rate, file_rate).astype(np.float32)


def split_windows(samples: np.ndarray, window_size: int) -> Iterator[np.ndarray]:
    """Yield zero-padded windows. Each ends at the lowest energy in its last sixth: a pause."""
    frame_size, frame_count = window_size // 300, 50
    while len(samples) > window_size:
        start = window_size - frame_count * frame_size
        energies = np.square(samples[start:window_size]).reshape(frame_count, -1).sum(axis=1)
        stop = start + energies.argmin() * frame_size + frame_size // 2
        yield np.pad(samples[:stop], (0, window_size - stop))
        samples = samples[stop:]
    yield np.pad(samples, (0, window_size - len(samples)))


def project_heads(attention, name: str, x: torch.Tensor) -> torch.Tensor:
    """Apply the projection `name` of `attention`, giving (batch, head, position, channel)."""
    return getattr(attention, name)(x).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)


def apply_attention(attention, x: torch.Tensor, keys, values) -> torch.Tensor:
    result = scaled_dot_product_attention(project_heads(attention, "q_proj", x), keys, values)
    return attention.out_proj(result.transpose(1, 2).flatten(2))


class Encoder(torch.nn.Module):
    """Maps a window of samples to each decoder layer's cross-attention keys and values."""

    def __init__(self, checkpoint, extractor) -> None:
        super().__init__()
        self.encoder, self.hop_length = checkpoint.model.encoder, extractor.hop_length
        self.attentions = torch.nn.ModuleList(
            layer.encoder_attn for layer in checkpoint.model.decoder.layers
        )
        self.window = torch.nn.Buffer(torch.hann_window(extractor.n_fft))
        self.filters = torch.nn.Buffer(torch.tensor(extractor.mel_filters.T, dtype=torch.float32))

    def forward(self, samples):
        spectrum = torch.stft(
            samples, len(self.window), self.hop_length, window=self.window, return_complex=True
        )
        power = spectrum.real[:, :-1] ** 2 + spectrum.imag[:, :-1] ** 2
        mel = (self.filters @ power).clamp(min=1e-10).log10()
        features = (torch.maximum(mel, mel.max() - 8) + 4) / 4
        x = self.encoder(features[None]).last_hidden_state
        return [project_heads(a, name, x) for a in self.attentions for name in ("k_proj", "v_proj")]


class DecoderStep(torch.nn.Module):
    """Maps a token to logits. `cache` and `audio` alternate the layers' keys and values."""

    def __init__(self, checkpoint) -> None:
        super().__init__()
        self.decoder, self.head = checkpoint.model.decoder, checkpoint.proj_out

    def forward(self, token, cache, audio):
        position = torch.arange(1) + cache[0].shape[2]
        x = self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight[position]
        next_cache = []
        for index, layer in enumerate(self.decoder.layers):
            pair = slice(2 * index, 2 * index + 2)
            normalized = layer.self_attn_layer_norm(x)
            for past, name in zip(cache[pair], ("k_proj", "v_proj"), strict=True):
                row = project_heads(layer.self_attn, name, normalized)
                next_cache.append(torch.cat([past, row], dim=2))
            x = x + apply_attention(layer.self_attn, normalized, *next_cache[pair])
            normalized = layer.encoder_attn_layer_norm(x)
            x = x + apply_attention(layer.encoder_attn, normalized, *audio[pair])
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.head(self.decoder.layer_norm(x)).flatten(), next_cache, audio


def import_encoder(checkpoint, extractor):
    module = Encoder(checkpoint, extractor).eval()
    return relay_like.from_pytorch(module, (torch.zeros(extractor.n_samples),))


def import_decoder(checkpoint):
    """Import the decoder, with the states `cache_N`, which grow in place, and `audio_N`."""
    config = checkpoint.config
    head_count, tensor_count = config.decoder_attention_heads, 2 * config.decoder_layers
    cache, audio = (
        [torch.zeros(1, head_count, length, config.d_model // head_count)] * tensor_count
        for length in (3, config.max_source_positions)
    )
    cache_length = relay_like.Dim(0, config.max_target_positions - 1, name="cache_length")
    mod, params = relay_like.from_pytorch(
        DecoderStep(checkpoint).eval(),
        (torch.tensor([[0]]), cache, audio),
        dynamic_shapes=(None, [{2: cache_length}] * tensor_count, [None] * tensor_count),
    )
    pairs = {x.name: f"next_{x.name}" for x in mod.main.params[1 : 1 + 2 * tensor_count]}
    mod = Module(replace(mod.main, output_names=("logits", *pairs.values())))
    return make_stateful(mod, pairs), params


def build_library(mod, params, weights: str):
    if weights == "int8":
        mod, params = relay_like.quantize_weights(mod, params, bits=8)
    return relay_like.build(mod, params)


def transcribe_window(encoder, decoder, window: np.ndarray, config, language=None) -> list[int]:
    """Return the text tokens of `window`. `config` is the checkpoint's generation config."""

    def append_token(token: int) -> np.ndarray:
        return decoder.run({"token": np.array([[token]])})[0]

    decoder.reset_state()
    decoder.set_state({f"audio_{i}": x for i, x in enumerate(encoder.run({"samples": window}))})
    logits = append_token(config.decoder_start_token_id)
    prompt = [config.no_timestamps_token_id]
    if config.is_multilingual:
        detected = max(config.lang_to_id.values(), key=lambda token: logits[token])
        language_token = config.lang_to_id[f"<|{language}|>"] if language else detected
        prompt = [language_token, config.task_to_id["transcribe"], *prompt]
    for token in prompt:
        logits = append_token(token)
    logits[config.begin_suppress_tokens] = -np.inf
    tokens = []
    while True:
        logits[config.suppress_tokens] = -np.inf
        if (token := int(logits.argmax())) == config.eos_token_id:
            return tokens
        tokens.append(token)
        if 1 + len(prompt) + len(tokens) >= config.max_length:
            return tokens
        logits = append_token(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=Path, help="a WAV file of any length, rate and channel count")
    parser.add_argument("--weights", choices=("fp32", "int8"), default="fp32")
    parser.add_argument("--language", help="a code such as en; by default, detected in each window")
    parser.add_argument("--model", default="openai/whisper-tiny", help="a name or a directory")
    args = parser.parse_args()
    try:
        processor = transformers.WhisperProcessor.from_pretrained(args.model)
        extractor = processor.feature_extractor
        samples = read_samples(args.audio, extractor.sampling_rate)
        checkpoint = transformers.WhisperForConditionalGeneration.from_pretrained(
            args.model, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    config = checkpoint.generation_config
    languages = [name.strip("<|>") for name in getattr(config, "lang_to_id", ["en"])]
    if args.language and args.language not in languages:
        parser.error(f"--language {args.language} is not one of: {', '.join(languages)}")
    encoder = build_library(*import_encoder(checkpoint, extractor), args.weights).load()
    decoder = build_library(*import_decoder(checkpoint), args.weights).load()
    for window in split_windows(samples, extractor.n_samples):
        tokens = transcribe_window(encoder, decoder, window, config, args.language)
        text = processor.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        print(text.strip(), flush=True)


if __name__ == "__main__":
    main()
