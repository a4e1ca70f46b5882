"""Benchmark the models against all baseline engines, and update the table in docs/performance.md.

    python -m benchmarks.table DIR [--models resnet18 minilm] [--threads 1 2] [--print]

Missing models are first written to DIR. The page has one table per CPU, and only the table of this
machine's CPU is replaced. Run it on an idle machine.
"""

import argparse
import platform
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.race import DEFAULT_ENGINES, compare_engines
from loopwright_runtime.files import write_atomically

MODELS = ("resnet18", "resnet50", "resnet101", "shufflenet_v2", "mobilenet_v2", "minilm")
BASELINE_ENGINES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "mnn": "MNN",
    "ncnn": "ncnn",
}
HEADINGS = (
    *("Model", "Threads", "loopwright (ms)", "Fastest peer", "Its time (ms)"),
    *("Speed against it", "Against ONNX Runtime", "Error"),
)
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
BEGIN, END = "<!-- table: begin -->", "<!-- table: end -->"
BLOCK_PATTERN = re.compile(f"{BEGIN}.*?{END}", re.DOTALL)
TOLERANCE = 1e-4
BASELINE_TOLERANCE = 1e-2  # a baseline with a larger error is treated as incorrect


def get_cpu_name() -> str:
    from tir import Target

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({Target.parse('llvm').cpu})"


def get_valid_baseline_times(results: dict[str, dict]) -> dict[str, float]:
    """Return the time of each baseline in `results` whose error is within BASELINE_TOLERANCE."""
    baselines = {name: row for name, row in results.items() if name in BASELINE_ENGINES}
    return {n: r["ms"] for n, r in baselines.items() if r.get("error", 1) <= BASELINE_TOLERANCE}


def format_row(model: str, threads: int, results: dict[str, dict]) -> tuple[str, ...]:
    result, baselines = results["loopwright"], get_valid_baseline_times(results)
    fastest = min(baselines, key=baselines.__getitem__)
    return (
        *(
            model,
            str(threads),
            f"{result['ms']:.2f}",
            BASELINE_ENGINES[fastest],
            f"{baselines[fastest]:.2f}",
        ),
        *(f"{baselines[name] / result['ms']:.2f}x" for name in (fastest, "onnxruntime")),
        f"{result['error']:.0e}",
    )


def format_table(measurements: dict[tuple[str, int], dict[str, dict]]) -> str:
    rows = [format_row(*key, results) for key, results in measurements.items()]
    alignments = ["---" if heading in ("Model", "Fastest peer") else "---:" for heading in HEADINGS]
    lines = [f"| {' | '.join(cells)} |" for cells in (HEADINGS, alignments, *rows)]
    baselines = []
    for name, title in BASELINE_ENGINES.items():
        failed_models = {
            model: None
            for (model, _), r in measurements.items()
            if name not in get_valid_baseline_times(r)
        }
        if any(name in get_valid_baseline_times(results) for results in measurements.values()):
            failure_note = f" (no result for {', '.join(failed_models)})" if failed_models else ""
            baselines.append(f"{title} {version(name)}{failure_note}")
    return "\n".join([*lines, "", f"CPU: {get_cpu_name()}. Peers: {', '.join(baselines)}."])


def replace_table(page: str, table: str, cpu_name: str) -> str:
    """Return `page` with `table` as the block of `cpu_name`, keeping other CPUs' blocks.

    A new CPU's block is inserted after the last block, or at the end of a page that has none.
    """
    if page.count(BEGIN) != page.count(END):
        sys.exit(f"{PAGE} has unbalanced {BEGIN} and {END} markers")
    block, matches = f"{BEGIN}\n{table}\n{END}", list(BLOCK_PATTERN.finditer(page))
    for match in matches:
        if f"CPU: {cpu_name}." in match[0]:
            return page[: match.start()] + block + page[match.end() :]
    if not matches:
        return f"{page}{block}\n"
    return f"{page[: matches[-1].end()]}\n\n{block}{page[matches[-1].end() :]}"


def measure_model(
    root: Path, model: str, threads: int, engines: Sequence[str], rounds: int
) -> dict:
    if not (root / model / "input.npz").exists():
        from benchmarks.make_models import ensure_model

        ensure_model(model, root)
    results = compare_engines(root / model, engines, threads, rounds)
    for name, result in results.items():
        summary = result.get("failed") or f"{result['ms']:.2f} ms, error {result['error']:.0e}"
        print(f"{model}, {threads} thread(s), {name}: {summary}", file=sys.stderr)
    if not results["loopwright"].get("error", 1) <= TOLERANCE:
        sys.exit(f"loopwright failed on {model}, so no table was written")
    if "onnxruntime" not in get_valid_baseline_times(results):
        sys.exit(f"ONNX Runtime gave no result for {model}, so no table was written")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the directory of the models")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=(1, 2))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--print", action="store_true", help="do not modify the page")
    args = parser.parse_args()
    measurements = {
        (model, threads): measure_model(
            args.directory.resolve(), model, threads, DEFAULT_ENGINES, args.rounds
        )
        for model in args.models
        for threads in args.threads
    }
    print(table := format_table(measurements))
    if not args.print:
        page = PAGE.read_text(encoding="utf-8") if PAGE.exists() else "# Performance\n\n"
        with write_atomically(PAGE) as file:
            file.write(replace_table(page, table, get_cpu_name()).encode())


if __name__ == "__main__":
    main()
