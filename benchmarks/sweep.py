"""Benchmark single convolutions and matmuls of pseudo-random shapes against ONNX Runtime.

    python -m benchmarks.sweep [--seconds 120] [--threads 1] [--kind conv] [--seeds 17 40]

A case is determined by its seed, so `--seeds` reproduces it. Results are sorted by ascending
speedup. Exits with 1 if a case raises an exception or exceeds the tolerance.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import relay_like
from benchmarks.race import Feeds, compute_relative_error, load_onnxruntime, time_calls

TOLERANCE = 1e-4
MAX_FLOPS, MAX_ELEMENTS = 8e9, 2**24
CHANNELS = (1, 3, 5, 8, 13, 16, 24, 32, 47, 58, 64, 96, 100, 128, 255, 256, 384, 512, 1024, 2048)
IMAGE_SIZES = (1, 2, 5, 7, 10, 14, 17, 28, 35, 56, 75, 112, 224, 320)
WINDOWS = (*[(1, 1)] * 4, *[(3, 3)] * 5, (5, 5), (7, 7), (1, 7), (7, 1), (2, 2), (1, 3))
SIZES = (1, 1, 2, 3, 7, 16, 31, 49, 64, 100, 128, 197, 384, 512, 768, 1000, 1536, 3072, 4096)
ROUNDS, ROUND_SECONDS = 2, 0.015


@dataclass(frozen=True)
class Case:
    operator: str
    data_shape: tuple[int, ...]
    other_shape: tuple[int, ...]
    flops: int
    output_size: int
    is_constant: bool = True  # whether `other_shape` is a weight
    attributes: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in (self.data_shape, self.other_shape))
        settings = (f"{key}={value}".replace(" ", "") for key, value in self.attributes.items())
        return " ".join(
            [self.operator, *shapes, *settings, *["(both free)"] * (not self.is_constant)]
        )


def make_conv_case(rng: random.Random) -> Case:
    channels, filters = rng.choice(CHANNELS), rng.choice(CHANNELS)
    groups = rng.choice([1] * 7 + [channels] * 2 + [rng.choice((2, 4, 32))])
    if 1 < groups == channels:
        filters = channels * rng.choice((1, 1, 1, 1, 2))
    channels, filters = (math.ceil(count / groups) * groups for count in (channels, filters))
    batch, width, window = (
        rng.choice((1, 1, 1, 1, 2, 8)),
        rng.choice(IMAGE_SIZES),
        rng.choice(WINDOWS),
    )
    sides = rng.choice((width, width, width, 1, rng.choice(IMAGE_SIZES))), width
    stride, dilation = rng.choice((1, 1, 1, 2)), rng.choice((1,) * 7 + (2,))
    spans = [(size - 1) * dilation + 1 for size in window]
    valid = rng.random() < 0.2 and all(s <= n for s, n in zip(spans, sides, strict=True))
    pads = [0 if valid else span // 2 for span in spans]
    pixels = math.prod(
        (n + 2 * pad - span) // stride + 1 for n, pad, span in zip(sides, pads, spans, strict=True)
    )
    weight, output_size = (filters, channels // groups, *window), batch * filters * pixels
    attributes = {"strides": [stride] * 2} if stride > 1 else {}
    attributes |= {"dilations": [dilation] * 2} if dilation > 1 else {}
    attributes |= {"pads": pads * 2} if any(pads) else {}
    attributes |= {"group": groups} if groups > 1 else {}
    flops = 2 * output_size * math.prod(weight[1:])
    return Case("Conv", (batch, channels, *sides), weight, flops, output_size, True, attributes)


def make_matmul_case(rng: random.Random) -> Case:
    rows, depth, columns = (rng.choice(SIZES) for _ in range(3))
    batch, constant = rng.choice(((), (), (), (2,), (12,))), rng.random() < 0.7
    output_size = math.prod(batch) * rows * columns
    data, other = (*batch, rows, depth), (*(() if constant else batch), depth, columns)
    if not batch and rng.random() < 0.3:
        return Case(
            "Gemm", data, other[::-1], 2 * output_size * depth, output_size, constant, {"transB": 1}
        )
    return Case("MatMul", data, other, 2 * output_size * depth, output_size, constant)


def make_case(seed: int) -> Case:
    """Return the case for `seed`: a convolution if it is even, and a matmul if it is odd."""
    rng = random.Random(seed)
    while True:
        case = (make_matmul_case if seed % 2 else make_conv_case)(rng)
        largest = max(math.prod(case.data_shape), math.prod(case.other_shape), case.output_size)
        if case.flops <= MAX_FLOPS and largest <= MAX_ELEMENTS:
            return case


def make_model(case: Case) -> tuple[onnx.ModelProto, Feeds]:
    rng = np.random.default_rng(0)
    feeds = {"x": rng.standard_normal(case.data_shape, np.float32)}
    feeds["w"] = rng.standard_normal(case.other_shape, np.float32)
    weights = [numpy_helper.from_array(feeds.pop("w"), "w")] if case.is_constant else []
    element_type = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node(case.operator, ["x", "w"], ["y"], **case.attributes)],
        "case",
        [
            helper.make_tensor_value_info(name, element_type, array.shape)
            for name, array in feeds.items()
        ],
        [helper.make_tensor_value_info("y", element_type, None)],
        weights,
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds


def measure_case(case: Case, threads: int) -> dict[str, Any]:
    """Measure each engine's minimum call time. Only one engine's threads exist at a time."""
    model, feeds = make_model(case)
    library = relay_like.build(*relay_like.from_onnx(model), threads=threads)
    best_seconds = baseline_seconds = math.inf
    for _ in range(ROUNDS):
        with library.load(threads) as loaded:
            best_seconds = min(best_seconds, *time_calls(lambda: loaded.run(feeds), ROUND_SECONDS))
            (actual,) = loaded.run(feeds)
        run_baseline = partial(load_onnxruntime(model.SerializeToString(), feeds, threads), feeds)
        baseline_seconds, expected = (
            min(baseline_seconds, *time_calls(run_baseline, ROUND_SECONDS)),
            run_baseline(),
        )
        del run_baseline
    return {
        "ratio": baseline_seconds / best_seconds,
        "us": 1e6 * best_seconds,
        "onnxruntime_us": 1e6 * baseline_seconds,
        "gflops": 1e-9 * case.flops / best_seconds,
        "error": compute_relative_error(actual, expected)
        if actual.shape == expected.shape
        else math.inf,
        "algorithms": [kernel["algorithm"] for kernel in loaded.kernels()],
    }


def run_sweep(seeds: Iterator[int], threads: int, seconds: float) -> Iterator[dict[str, Any]]:
    deadline = time.monotonic() + seconds
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        case = make_case(seed)
        try:
            result = measure_case(case, threads)
        except Exception as error:  # record the failure and continue with the next case
            result = {"failed": f"{type(error).__name__}: {error}"}
        if not result.get("error", 0) <= TOLERANCE:
            result = {"failed": f"relative error {result['error']:.1e}"}
        yield {"seed": seed, "case": str(case), **result}


def print_report(results: list[dict[str, Any]], row_count: int) -> None:
    print(" seed  ratio        us    ORT us  GFLOP/s  error  case: algorithms")
    timed = [result for result in results if "failed" not in result]
    for r in results[: len(results) - len(timed) + row_count]:
        if "failed" in r:
            print(f"{r['seed']:5}  FAILED {r['case']}: {r['failed']}")
        else:
            print(
                f"{r['seed']:5} {r['ratio']:6.2f} {r['us']:9.1f} {r['onnxruntime_us']:9.1f} "
                f"{r['gflops']:8.1f}  {r['error']:.0e}  {r['case']}: {' '.join(r['algorithms'])}"
            )
    if ratios := [result["ratio"] for result in timed]:
        print(
            f"{len(results)} cases: {len(results) - len(timed)} failed, "
            f"{sum(ratio < 0.95 for ratio in ratios)} below 0.95x, "
            f"geometric mean {statistics.geometric_mean(ratios):.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="time budget for starting cases")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--kind", choices=["conv", "matmul"])
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these cases")
    parser.add_argument("--show", type=int, default=30, help="number of rows to print")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    seeds = iter(args.seeds or itertools.count(args.start))
    if args.kind and not args.seeds:
        seeds = (seed for seed in seeds if seed % 2 == (args.kind == "matmul"))
    results = sorted(run_sweep(seeds, args.threads, args.seconds), key=lambda r: r.get("ratio", 0))
    if args.json:
        print(json.dumps(results))
    else:
        print_report(results, args.show)
    sys.exit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
