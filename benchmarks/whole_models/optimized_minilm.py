"""Time MiniLM after ONNX Runtime's transformer optimizer, beside the plain model.

    python -m benchmarks.whole_models.optimized_minilm DIR [--threads 2] [--no-build]

Each model is built for 128 tokens, and for ranges of batch sizes and lengths. ONNX Runtime runs the
same file as the library. Exits with 1 if a result is wrong.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.race import Feeds
from benchmarks.whole_models import harness
from relay_like import Dim

TOLERANCE = 1e-4
DIMS = {
    "static": {"batch_size": 1, "sequence_length": 128},
    "dynamic": {"batch_size": Dim(1, 32, typical=1), "sequence_length": Dim(1, 512, typical=64)},
}
SHAPES = {"static": [(1, 128)], "dynamic": [(1, 16), (1, 128), (4, 64)]}


def write_models(plain_path: Path, optimized_path: Path) -> None:
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), plain_path)
    optimized = optimize_model(str(plain_path), "bert", num_heads=12, hidden_size=384)
    print(
        {name: count for name, count in optimized.get_fused_operator_statistics().items() if count}
    )
    optimized.save_model_to_file(str(optimized_path))


def make_feeds(batch_size: int, length: int, dtype: str) -> Feeds:
    """Return pseudo-random tokens, of which each sample after the first has some padding."""
    tokens = np.random.default_rng(0).integers(1000, 30_000, (batch_size, length)).astype(dtype)
    mask = np.arange(length) < length - 5 * np.arange(batch_size)[:, None]
    return {"input_ids": tokens, "attention_mask": mask.astype(dtype), "token_type_ids": 0 * tokens}


def main() -> int:
    arguments = harness.make_parser(__doc__).parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.directory / f"minilm_{name}.onnx" for name in ("plain", "optimized")}
    if not paths["optimized"].exists():
        write_models(*paths.values())
    errors = []
    for kind, dims in DIMS.items():
        for name, path in paths.items():
            library_path = path.with_suffix(f".{kind}.so")
            if not arguments.no_build:
                harness.build_library(path, library_path, arguments.threads, dims=dims)
            requests = {f"{name} {kind} {x}": make_feeds(*x, "int64") for x in SHAPES[kind]}
            errors.append(
                harness.compare_with_onnxruntime(
                    path, library_path, requests, arguments.threads, arguments.rounds
                )
            )
    return int(not max(errors) <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
