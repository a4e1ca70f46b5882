"""Test the example with the published voice, which the first run downloads."""

import json
import runpy
import sys
import wave
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "speak_phonemes.py")
PHONEMES = "həlˈəʊ wˈɜːld!"  # noqa: RUF001


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
    return runpy.run_path(EXAMPLE, run_name="__main__")


def test_speech_without_noise_matches_onnxruntime(tmp_path, monkeypatch):
    example = run_example(monkeypatch, PHONEMES, tmp_path / "hello.wav", "--noise", 0)
    with wave.open(str(tmp_path / "hello.wav")) as file:
        assert file.getframerate() == 22050
        samples = np.frombuffer(file.readframes(file.getnframes()), "int16") / 32767

    model_path, config_path = (
        huggingface_hub.hf_hub_download(example["REPOSITORY"], example["VOICE"] + suffix)
        for suffix in ("", ".json")
    )
    ids = example["encode_phonemes"](PHONEMES, json.loads(Path(config_path).read_bytes()))
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}
    (expected,) = onnxruntime.InferenceSession(model_path).run(None, feeds)
    np.testing.assert_allclose(samples, expected.ravel(), rtol=0, atol=1e-3 * expected.max())


def test_unknown_phoneme_reports_error(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_example(monkeypatch, "Q", tmp_path / "hello.wav")
    assert "no phonemes ['Q']" in capsys.readouterr().err
