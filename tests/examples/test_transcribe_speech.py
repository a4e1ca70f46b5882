"""Test the example against transformers, on a small Whisper with random weights."""

import runpy
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from scipy.io import wavfile

EXAMPLE = Path(__file__).parents[2] / "examples" / "transcribe_speech.py"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
SAMPLE_RATE = 16_000


def create_checkpoint():
    torch.manual_seed(0)
    special_tokens = {"pad_token_id": 90, "eos_token_id": 90, "decoder_start_token_id": 91}
    config = transformers.WhisperConfig(
        vocab_size=100,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        max_source_positions=50,
        max_target_positions=16,
        init_std=0.3,
        bos_token_id=90,
        **special_tokens,
    )
    checkpoint = transformers.WhisperForConditionalGeneration(config).eval()
    checkpoint.generation_config = transformers.GenerationConfig(
        max_length=16,
        is_multilingual=True,
        lang_to_id={"<|en|>": 92, "<|de|>": 93},
        task_to_id={"transcribe": 94},
        no_timestamps_token_id=99,
        begin_suppress_tokens=[90],
        suppress_tokens=list(range(91, 100)),
        **special_tokens,
    )
    return checkpoint


def create_tone(sample_rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)


@pytest.fixture(scope="module")
def whisper():
    checkpoint = create_checkpoint()
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    modules = example.import_encoder(checkpoint, extractor), example.import_decoder(checkpoint)
    noise = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE)
    windows = np.float32([noise, create_tone(SAMPLE_RATE)])
    features = extractor(windows, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return checkpoint, modules, windows, features


def test_fp32_tokens_match_transformers(whisper):
    checkpoint, modules, windows, features = whisper
    models = [example.build_library(*module, "fp32").load() for module in modules]
    config = checkpoint.generation_config
    for language in (None, "en", "de"):
        for window, feature in zip(windows, features, strict=True):
            (expected,) = checkpoint.generate(feature[None], language=language, task="transcribe")
            assert example.transcribe_window(*models, window, config, language) == expected.tolist()


def test_int8_logits_match_transformers(whisper):
    checkpoint, modules, windows, features = whisper
    encoder, decoder = (example.build_library(*module, "int8").load() for module in modules)
    decoder.set_state({f"audio_{i}": x for i, x in enumerate(encoder.run({"samples": windows[0]}))})
    tokens = [91, 92, 94, 99, 5, 17]
    actual = np.stack([decoder.run({"token": np.array([[token]])})[0] for token in tokens])
    with torch.no_grad():
        result = checkpoint(features[:1], decoder_input_ids=torch.tensor([tokens]))
    expected = result.logits[0].numpy()
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.1


@pytest.mark.parametrize(
    ("width", "channel_count", "sample_rate"),
    [(1, 1, 8000), (2, 1, 16_000), (2, 2, 44_100), (3, 2, 48_000), (4, 6, 22_050)],
)
def test_integer_formats_give_the_same_samples(tmp_path, width, channel_count, sample_rate):
    codes = np.round((create_tone(sample_rate) + (width == 1)) * 2 ** (8 * width - 1))
    frames = np.repeat(codes.astype("<i4"), channel_count).view("u1").reshape(-1, 4)[:, :width]
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((channel_count, width, sample_rate, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    samples = example.read_samples(tmp_path / "tone.wav", SAMPLE_RATE)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[50:-50], create_tone(SAMPLE_RATE)[50:-50], atol=0.01)


def test_float_channels_are_averaged(tmp_path):
    tone = create_tone(SAMPLE_RATE)
    wavfile.write(tmp_path / "tone.wav", SAMPLE_RATE, np.stack([0 * tone, tone], axis=1))
    samples = example.read_samples(tmp_path / "tone.wav", SAMPLE_RATE)
    np.testing.assert_allclose(samples, tone / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "cannot read .*No such file"),
        (lambda path: path.write_bytes(b""), "not a WAV file"),
        (lambda path: path.write_bytes(b"ID3" + bytes(100)), "not a WAV file"),
        (lambda path: path.write_bytes(b"RIFF\xff\0\0\0WAVEfmt \x10\0"), "not a WAV file"),
        (lambda path: wavfile.write(path, 8000, np.int16([])), "no samples"),
        (lambda path: wavfile.write(path, 8000, np.float32([np.nan])), "NaN"),
        (lambda path: wavfile.write(path, 0, np.int16([1])), "sample rate 0"),
    ],
)
def test_invalid_file_reports_error(tmp_path, write_file, message):
    write_file(tmp_path / "speech.wav")
    with pytest.raises(ValueError, match=message):
        example.read_samples(tmp_path / "speech.wav", SAMPLE_RATE)


def test_long_audio_is_split_at_silence():
    samples = np.ones(7000, "float32")
    samples[2700:2710] = samples[5500:5510] = 0
    windows = list(example.split_windows(samples, 3000))
    assert [window.shape for window in windows] == [(3000,)] * 3
    assert [window.sum() for window in windows] == [2700, 2790, 1490]
