"""Time a Llama-architecture checkpoint in three engines, with 32-, 8- and 4-bit weights.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
    python -m benchmarks.decoder DIRECTORY

llama.cpp must be built for the host, as above. DIRECTORY keeps the other engines' files between
runs. Each engine runs in its own process. A row has the best tokens a second for a 128-token prompt
(prefill) and for 128 single tokens after it (decode), and the mean KL divergence of the decoded
positions from float32 PyTorch. Decode is also given as a fraction of its bound: the file and a
float32 cache, read once at the measured bandwidth.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.decoder.artifacts import WRITERS, Artifacts, write_reference
from benchmarks.decoder.bandwidth import measure_read_bandwidth
from benchmarks.decoder.engines import measure_engine

HEADER = """\
| Threads | Bits | Engine | Prefill | Decode | Of the bound | KL divergence | File, MB |
|---|---|---|---|---|---|---|---|"""


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def print_rows(artifacts: Artifacts, options: argparse.Namespace, thread_count: int) -> None:
    bandwidth = run_in_subprocess(measure_read_bandwidth, thread_count)
    print(f"\nMemory bandwidth with {thread_count} threads: {bandwidth / 1e9:.1f} GB/s\n\n{HEADER}")
    for bits in options.bits:
        rows = {}
        for engine in options.engines:
            arguments = artifacts, engine, bits, thread_count, options.rounds
            row = rows[engine] = run_in_subprocess(measure_engine, *arguments)
            speeds = f"{row['prefill']:.0f} | {row['decode']:.1f}"
            fraction = row["decode"] * (row["file_bytes"] + row["cache_bytes"]) / bandwidth
            print(
                f"| {thread_count} | {bits} | {engine} | {speeds} "
                f"| {fraction:.0%} | {row['kl_divergence']:.2g} | {row['file_bytes'] / 1e6:.0f} |",
                flush=True,
            )
        if (own := rows.pop("loopwright", None)) and rows:
            prefill, decode = (
                own[phase] / max(row[phase] for row in rows.values())
                for phase in ("prefill", "decode")
            )
            print(f"| | | over the fastest peer | {prefill:.2f}x | {decode:.2f}x | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--bits", nargs="+", type=int, choices=(32, 8, 4), default=(32, 8, 4))
    parser.add_argument("--threads", nargs="+", type=int, default=(1, 2))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--step", choices=("build", "time"), help="run only this step")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    artifacts = Artifacts(options.directory, options.model)
    if options.step != "time":
        if not artifacts.get_path("reference.npz").exists():
            run_in_subprocess(write_reference, artifacts)
        for engine in options.engines:
            run_in_subprocess(WRITERS[engine], artifacts, options.bits, options.threads)
    if options.step != "build":
        for thread_count in options.threads:
            print_rows(artifacts, options, thread_count)


if __name__ == "__main__":
    main()
