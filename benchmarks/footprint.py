"""Measure a model's build time, build memory and run-time memory, and the overhead of a call.

    python -m benchmarks.footprint DIR/resnet50 [--threads 2] [--json]

Each measurement uses a new process and no cache. Exits with 1 if any exceeds its budget.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.race import time_calls

BUDGETS = {
    "build_seconds": 15,
    "build_peak_mb": 1500,
    "run_mb_beyond_weights": 30,
    "call_microseconds": 20,
}
POLL_SECONDS = 0.05


def read_status_mb(key: str, pid: int | str = "self") -> float:
    """Return field `key` of /proc/`pid`/status in MB: VmRSS is resident memory, VmHWM its peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(x.split()[1]) * 1024e-6 for x in lines if x.startswith(f"{key}:")), 0.0)


def measure_build(model_directory: Path, library: Path, threads: int) -> dict[str, float]:
    """Compile the model to `library`. Return the build time and an upper bound on its memory.

    The bound is the maximum, over time, of the sum of the running processes' peak memory.
    """
    with np.load(model_directory / "input.npz") as feeds:
        shapes = [f"--shape={name}={feeds[name].shape}" for name in feeds]
    command = [
        "compile",
        model_directory / "model.onnx",
        "-o",
        library,
        f"--threads={threads}",
        *shapes,
    ]
    start, peak = time.perf_counter(), 0.0
    process = psutil.Popen(
        [sys.executable, "-m", "loopwright", *command],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"LOOPWRIGHT_CACHE": "off"},
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):  # a process has just exited
            tree = (process, *process.children(recursive=True))
            peak = max(peak, sum(read_status_mb("VmHWM", member.pid) for member in tree))
        time.sleep(POLL_SECONDS)
    if process.returncode:
        sys.exit(f"compiling {model_directory} failed with exit code {process.returncode}")
    return {"build_seconds": time.perf_counter() - start, "build_peak_mb": peak}


def measure_run(model_directory: Path, library: Path, threads: int) -> dict[str, float]:
    """Measure the peak memory of loading and running `library`, excluding Python and the inputs."""
    import loopwright_runtime

    feeds = dict(np.load(model_directory / "input.npz"))
    before = read_status_mb("VmRSS")
    with loopwright_runtime.load(library, threads) as model:
        model.time(feeds, runs=3)
        growth = read_status_mb("VmHWM") - before
    weights = (model.description["weight_bytes"] - model.description["cold_weight_bytes"]) / 1e6
    return {
        "run_mb": growth,
        "packed_weights_mb": weights,
        "run_mb_beyond_weights": growth - weights,
    }


def measure_call_overhead(threads: int, batch: Any = 1) -> dict[str, float]:
    """Measure the median call time of a one-operator model whose leading dimension is `batch`."""
    import relay_like

    x = relay_like.var("x", (batch, 16))
    library = relay_like.build(relay_like.Module.of([x], relay_like.ops.relu(x)), {})
    feeds = {"x": np.ones((1, 16), np.float32)}
    with library.load(threads) as model:
        times = time_calls(lambda: model.run(feeds), 0.2)
    return {"call_microseconds": 1e6 * statistics.median(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="contains model.onnx and input.npz")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as temporary_directory, executor:
        job = args.directory, Path(temporary_directory, "model.so"), args.threads
        measurements = (
            measure_build(*job)
            | executor.submit(measure_run, *job).result()
            | measure_call_overhead(args.threads)
        )
    if args.json:
        print(json.dumps(measurements))
    else:
        for name, value in measurements.items():
            budget = f"   budget {BUDGETS[name]}" if name in BUDGETS else ""
            print(f"{name.replace('_', ' '):24}{value:8.1f}{budget}")
    sys.exit(any(measurements[name] > budget for name, budget in BUDGETS.items()))


if __name__ == "__main__":
    main()
