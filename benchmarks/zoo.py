"""Check many networks: the error through each importer, the build time, and the speed.

    pip install -e '.[bench]'
    python -m benchmarks.zoo DIR [NAME ...] [--threads 1,2] [--write-only]

Each network is written once, into DIR/NAME. Errors are relative to the largest output, against
PyTorch for networks that come from it and unoptimized ONNX Runtime for the rest. Builds start with
an empty cache. Speed is ONNX Runtime's time over loopwright's. Exits with 1 on any failure.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import relay_like
from benchmarks.race import compare_engines, compute_reference, compute_relative_error, import_model

TOLERANCE = 1e-4
ROUNDS = 3


def check_network(name: str, model_directory: Path) -> tuple[list[str], list[float]]:
    """Return the table cells for each importer's error and the build time, and the errors."""
    import torch  # Imported lazily, because every engine's process imports this module.

    from benchmarks.support.zoo_networks import MODULES

    path, feeds = model_directory / "model.onnx", dict(np.load(model_directory / "input.npz"))
    start = time.perf_counter()
    library = relay_like.build(*import_model(path, feeds), threads=1)
    seconds = time.perf_counter() - start
    results = [library.load().run(feeds)[0]]
    if name in MODULES:
        module, example = MODULES[name]()[0], torch.from_numpy(feeds["input"])
        with torch.no_grad():
            expected = module(example).numpy()
        library = relay_like.build(*relay_like.from_pytorch(module, (example,)), threads=1)
        model = library.load()
        results.append(model.run({model.inputs[0].name: feeds["input"]})[0])
    else:
        expected = compute_reference(path, feeds)
    errors = [compute_relative_error(result, expected.ravel()) for result in results]
    cells = [f"{errors[0]:.1e}", f"{errors[1]:.1e}" if name in MODULES else "", f"{seconds:.1f} s"]
    return cells, errors


def measure_network(
    name: str, model_directory: Path, thread_counts: list[int], speed_only: bool
) -> tuple[list[str], bool]:
    """Return the table cells of network `name`, and whether its errors are within TOLERANCE."""
    cells, errors = ([], []) if speed_only else check_network(name, model_directory)
    for threads in thread_counts:
        rows = compare_engines(
            model_directory, ["loopwright", "onnxruntime"], threads, ROUNDS
        ).values()
        if failures := [row["failed"] for row in rows if "failed" in row]:
            raise RuntimeError(failures[0])
        result, baseline = rows
        errors.append(result["error"])
        cells.append(f"{result['ms']:.1f} ms, {baseline['ms'] / result['ms']:.2f}x")
    return cells, all(error < TOLERANCE for error in errors)


def main() -> int:
    from benchmarks.make_models import ensure_model
    from benchmarks.support.zoo_networks import WRITERS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WRITERS))
    parser.add_argument("--threads", default="1,2", help="empty to skip timing")
    parser.add_argument("--write-only", action="store_true")
    parser.add_argument(
        "--speed-only", action="store_true", help="check against ONNX Runtime alone"
    )
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in WRITERS]:
        parser.error(f"unknown network {unknown[0]!r}; see --help")
    directories = {
        name: ensure_model(name, args.directory.resolve(), WRITERS)
        for name in args.names or WRITERS
    }
    if args.write_only:
        return 0
    counts = [int(count) for count in args.threads.split(",") if count]
    headings = ["Network", "Error from ONNX", "Error from PyTorch", "Import and build"]
    headings = headings[:1] if args.speed_only else headings
    headings += [f"{count} thread{'s' * (count > 1)}" for count in counts]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    failed_names = []
    for name, directory in directories.items():
        with tempfile.TemporaryDirectory() as os.environ["LOOPWRIGHT_CACHE"]:
            try:
                cells, is_correct = measure_network(name, directory, counts, args.speed_only)
            except Exception as error:  # Report the failure and continue with the next network.
                cells, is_correct = [repr(error)[:300]], False
        print(f"| {' | '.join([name, *cells])} |", flush=True)
        failed_names += [] if is_correct else [name]
    if failed_names:
        print(f"Failed, or relative error above {TOLERANCE}: {', '.join(failed_names)}")
    return bool(failed_names)


if __name__ == "__main__":
    sys.exit(main())
