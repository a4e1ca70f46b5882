"""Compile the Piper text-to-speech model as it is, and speak a line of phonemes into a WAV file.

    pip install . huggingface_hub
    python examples/speak_phonemes.py "həlˈəʊ wˈɜːld!" hello.wav

`espeak-ng -q --ipa TEXT` prints a text's phonemes. The first run downloads the voice (63 MB) from
Hugging Face. One library serves every length up to MAX_PHONEME_COUNT.
"""  # noqa: RUF002

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import relay_like

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MAX_PHONEME_COUNT = 500
START, SEPARATOR, END = "^", "_", "$"


def encode_phonemes(phonemes: str, config: dict) -> np.ndarray:
    """Return the IDs of `phonemes` as a batch of one, with a separator after each ID."""
    id_map = config["phoneme_id_map"]
    if unknown := sorted(set(phonemes) - set(id_map)):
        raise ValueError(f"the voice has no phonemes {unknown}")
    if len(phonemes) > MAX_PHONEME_COUNT:
        raise ValueError(f"{len(phonemes)} phonemes exceed the limit of {MAX_PHONEME_COUNT}")
    return np.array([[id_map[symbol][0] for symbol in SEPARATOR.join(START + phonemes + END)]])


def synthesize_speech(ids: np.ndarray, config: dict, noise: float, seed: int) -> np.ndarray:
    """Return the samples for the phoneme `ids`. The model itself predicts their number."""
    dims = {"batch_size": 1, "phonemes": relay_like.Dim(1, 2 * MAX_PHONEME_COUNT + 3, typical=128)}
    mod, params = relay_like.from_onnx(hf_hub_download(REPOSITORY, VOICE), dims=dims)
    model = relay_like.build(mod, params).load()
    model.set_seed(seed)
    voice = config["inference"]
    scales = [noise * voice["noise_scale"], voice["length_scale"], noise * voice["noise_w"]]
    (audio,) = model.run(
        {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32(scales)}
    )
    return audio.ravel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("phonemes", help="in the International Phonetic Alphabet")
    parser.add_argument("output", type=Path, help="the WAV file to write")
    parser.add_argument("--noise", type=float, default=1, help="scales the random variation")
    parser.add_argument("--seed", type=int, default=0, help="selects the random variation")
    args = parser.parse_args()
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_bytes())
    try:
        ids = encode_phonemes(args.phonemes, config)
    except ValueError as error:
        parser.error(str(error))
    samples = synthesize_speech(ids, config, args.noise, args.seed)
    rate = config["audio"]["sample_rate"]
    with wave.open(str(args.output), "wb") as file:
        file.setparams((1, 2, rate, samples.size, "NONE", ""))
        file.writeframes(np.int16(samples * 32767).tobytes())
    print(f"{args.output}: {samples.size / rate:.2f} s")


if __name__ == "__main__":
    main()
