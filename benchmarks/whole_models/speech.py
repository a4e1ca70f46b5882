"""Time the published Piper and Kokoro text-to-speech models against ONNX Runtime.

    python -m benchmarks.whole_models.speech DIR --model piper --threads 1

One library speaks every length, and Piper's noise is 0. Kokoro takes the phase of rounding noise,
so ONNX Runtime's own samples change completely when its input changes by 1e-7. So the library
also returns the spectra of its oscillator, and its reference is ONNX Runtime with the same spectra.
"""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.race import Feeds, create_onnxruntime_session
from benchmarks.whole_models import harness

SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ. "  # noqa: RUF001
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
KOKORO_SPECTRA = "/decoder/decoder/generator/Concat_3_output_0"  # Magnitudes and phases.
MAX_ERROR = 1e-3


def read_json(repository: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def make_piper_feeds(phonemes: str) -> Feeds:
    id_map = read_json(PIPER[0], f"{PIPER[1]}.json")["phoneme_id_map"]
    ids = np.array([[id_map[symbol][0] for symbol in "_".join(f"^{phonemes}$")]])
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


def make_kokoro_feeds(phonemes: str) -> Feeds:
    """Return the feeds for `phonemes`, in a pseudo-random voice."""
    vocabulary = read_json(KOKORO[0], "tokenizer.json")["model"]["vocab"]
    ids = np.array([[vocabulary[symbol] for symbol in f"${phonemes}$"]])
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def compute_piper_error(
    model_path: Path, feeds: Feeds, actual: harness.Arrays, expected: harness.Arrays
) -> float:
    return harness.compute_max_error(actual, expected)


def compute_kokoro_error(
    model_path: Path, feeds: Feeds, actual: harness.Arrays, expected: harness.Arrays
) -> float:
    """Return the error of the samples in `actual`, against ONNX Runtime with the same spectra."""
    model, (samples, spectra) = onnx.load(model_path), actual
    model.graph.node.remove(next(x for x in model.graph.node if KOKORO_SPECTRA in x.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(spectra, KOKORO_SPECTRA))
    session = create_onnxruntime_session(model.SerializeToString(), 0)
    return harness.compute_max_error([samples], session.run(None, feeds))


@dataclass(frozen=True)
class SpeechModel:
    source: tuple[str, str]
    dims: Mapping[str, int | tuple[int, int, int]]  # A tuple has the arguments of a Dim.
    outputs: list[str]
    make_feeds: Callable[[str], Feeds]
    phoneme_counts: tuple[int, ...]
    compute_error: Callable[[Path, Feeds, harness.Arrays, harness.Arrays], float]


MODELS = {
    "piper": SpeechModel(
        PIPER,
        {"batch_size": 1, "phonemes": (1, 1024, 128)},
        ["output"],
        make_piper_feeds,
        (8, 52, 416),
        compute_piper_error,
    ),
    "kokoro": SpeechModel(
        KOKORO,
        {"sequence_length": (2, 512, 64)},
        ["waveform", KOKORO_SPECTRA],
        make_kokoro_feeds,
        (8, 52),
        compute_kokoro_error,
    ),
}


def main() -> int:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="piper")
    args = parser.parse_args()
    model, library_path = MODELS[args.model], args.directory / f"{args.model}.so"
    model_path = Path(hf_hub_download(*model.source))
    if not args.no_build:
        from relay_like import Dim

        args.directory.mkdir(parents=True, exist_ok=True)
        dims = {name: x if isinstance(x, int) else Dim(*x) for name, x in model.dims.items()}
        options = {"dims": dims, "outputs": model.outputs}
        harness.build_library(model_path, library_path, args.threads, **options)
    errors = []
    for count in model.phoneme_counts:
        feeds = model.make_feeds((SENTENCE * count)[:count])
        requests = {f"{args.model}, {count} phonemes": feeds}
        compute_error = partial(model.compute_error, model_path, feeds)
        errors.append(
            harness.compare_with_onnxruntime(
                model_path, library_path, requests, args.threads, args.rounds, compute_error
            )
        )
    return int(not np.max(errors) <= MAX_ERROR)


if __name__ == "__main__":
    sys.exit(main())
