"""Time Whisper against CTranslate2 on one window of speech, with greedy decoding.

    python -m benchmarks.whisper DIRECTORY

DIRECTORY keeps the models and the speech between runs; delete its .so files to rebuild them. The
speech is DIRECTORY/speech.wav, which espeak-ng writes if it is missing. loopwright's time includes
its mel front end. CTranslate2 has none, so its time starts from the features. Each row has the best
of several runs in a new process, and says whether the tokens equal float32 PyTorch's.
"""

import argparse
import subprocess
import timeit
from pathlib import Path

import numpy as np

import loopwright_runtime
from benchmarks.decoder.__main__ import run_in_subprocess

MODEL_NAME = "openai/whisper-tiny"
TEXT = (
    "The weather was cold this morning, so we stayed at home and made a pot of coffee. "
    "In the afternoon, my brother called to say that the train would be late. "
    "We walked to the station together, and waited for about an hour. "
    "When he finally arrived, everyone was happy to see him."
)


def write_artifacts(directory: Path, weight_types: list[str]) -> None:
    """Write each file that `directory` lacks."""
    import torch
    import transformers
    from ctranslate2.converters import TransformersConverter

    from examples import transcribe_speech as example

    checkpoint = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL_NAME)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(MODEL_NAME)
    if not (speech := directory / "speech.wav").exists():
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", speech, TEXT], check=True)
    if not (reference := directory / "reference.npz").exists():
        samples = example.read_samples(speech, extractor.sampling_rate)
        window = next(example.split_windows(samples, extractor.n_samples))
        features = extractor(window, sampling_rate=extractor.sampling_rate).input_features
        (tokens,) = checkpoint.generate(torch.tensor(np.array(features)), language="en")
        np.savez(reference, window=window, features=features, tokens=tokens.numpy())
    if not (converted := directory / "ctranslate2").exists():
        TransformersConverter(MODEL_NAME).convert(str(converted))
    importers = {
        "encoder": lambda: example.import_encoder(checkpoint, extractor),
        "decoder": lambda: example.import_decoder(checkpoint),
    }
    for weights in weight_types:
        for name, import_module in importers.items():
            if not (path := directory / f"{name}-{weights}.so").exists():
                example.build_library(*import_module(), weights).export_library(path)


def load_loopwright(directory: Path, weights: str, thread_count: int):
    from transformers import GenerationConfig

    from examples.transcribe_speech import transcribe_window

    config = GenerationConfig.from_pretrained(MODEL_NAME)
    window = np.load(directory / "reference.npz")["window"]
    encoder, decoder = (
        loopwright_runtime.load(directory / f"{name}-{weights}.so", thread_count)
        for name in ("encoder", "decoder")
    )
    return lambda: transcribe_window(encoder, decoder, window, config, "en")


def load_ctranslate2(directory: Path, weights: str, thread_count: int):
    import ctranslate2

    model = ctranslate2.models.Whisper(
        str(directory / "ctranslate2"),
        compute_type={"fp32": "float32", "int8": "int8"}[weights],
        intra_threads=thread_count,
    )
    features = np.load(directory / "reference.npz")["features"]
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def transcribe_features() -> list[int]:
        view = ctranslate2.StorageView.from_array(features)
        return model.generate(view, [prompt], beam_size=1)[0].sequences_ids[0]

    return transcribe_features


LOADERS = {"loopwright": load_loopwright, "ctranslate2": load_ctranslate2}


def measure_engine(engine: str, round_count: int, *arguments) -> tuple[float, list[int]]:
    """Return the best time in seconds, and the tokens."""
    transcribe = LOADERS[engine](*arguments)
    tokens = transcribe()
    return min(timeit.repeat(transcribe, number=1, repeat=round_count)), tokens


def print_rows(options: argparse.Namespace, weights: str, thread_count: int) -> None:
    expected = np.load(options.directory / "reference.npz")["tokens"].tolist()
    seconds = {}
    for engine in LOADERS:
        arguments = engine, options.rounds, options.directory, weights, thread_count
        seconds[engine], tokens = run_in_subprocess(measure_engine, *arguments)
        print(
            f"| {thread_count} | {weights} | {engine} | {1e3 * seconds[engine]:.0f} "
            f"| {len(tokens)} | {'yes' if tokens == expected else 'no'} |",
            flush=True,
        )
    print(f"| | | speedup | {seconds['ctranslate2'] / seconds['loopwright']:.2f}x | | |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--weights", nargs="+", choices=("fp32", "int8"), default=["int8"])
    parser.add_argument("--threads", nargs="+", type=int, default=(1, 2))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step", choices=("build", "time"), help="run only this step")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    if options.step != "time":
        run_in_subprocess(write_artifacts, options.directory, options.weights)
    if options.step != "build":
        print("| Threads | Weights | Engine | Time, ms | Tokens | PyTorch's |\n" + "|---" * 6 + "|")
        for weights in options.weights:
            for thread_count in options.threads:
                print_rows(options, weights, thread_count)


if __name__ == "__main__":
    main()
