"""Benchmark libraries with symbolic dimensions against static builds and other engines.

    python -m benchmarks.dynamic prepare DIR    # build the libraries for the next two commands
    python -m benchmarks.dynamic requests DIR   # MiniLM, against ONNX Runtime and OpenVINO
    python -m benchmarks.dynamic shapes DIR     # CNNs, against static builds and ONNX Runtime
    python -m benchmarks.dynamic footprint DIR  # size, build time, memory and call overhead

DIR is the output directory of make_models.py. `prepare` writes to DIR/MODEL/libraries. It always
rebuilds the dynamic libraries, and keeps existing static ones: delete those to rebuild them.
Run the other commands on an idle machine. They exit with 1 if an output is incorrect.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

from benchmarks.support.dynamic_footprint import report_call_overhead, report_footprint
from benchmarks.support.dynamic_models import INPUT_RANGES, DynamicModel
from benchmarks.support.dynamic_speed import compare_requests, compare_shapes

REQUEST_MODEL = "minilm"
SHAPE_MODELS = [name for name in INPUT_RANGES if name != REQUEST_MODEL]
REQUEST_THREADS, DEFAULT_THREADS = [1, 2], [2]
SHAPE_COUNT = 20


def prepare_libraries(args: argparse.Namespace) -> bool:
    for name in args.models:
        model, is_request_model = DynamicModel(args.directory, name), name == REQUEST_MODEL
        thread_counts = args.threads or (REQUEST_THREADS if is_request_model else DEFAULT_THREADS)
        shapes = (
            [] if is_request_model or args.only == "dynamic" else model.sample_shapes(args.count)
        )
        variants = shapes if args.only == "static" else [None, *shapes]
        for threads, shape in itertools.product(thread_counts, variants):
            path, start = model.get_library_path(threads, shape), time.perf_counter()
            if shape is None or not path.exists():
                model.build_library(path, threads, shape)
                print(f"{path}: {time.perf_counter() - start:.1f} s", flush=True)
    return True


def benchmark_requests(args: argparse.Namespace) -> bool:
    model = DynamicModel(args.directory, REQUEST_MODEL)
    results = [compare_requests(model, n, args.count, args.rounds) for n in args.threads]
    return all(results)


def benchmark_shapes(args: argparse.Namespace) -> bool:
    results = [
        compare_shapes(DynamicModel(args.directory, name), threads, args.count, args.rounds)
        for name, threads in itertools.product(args.models, args.threads)
    ]
    return all(results)


def benchmark_footprint(args: argparse.Namespace) -> bool:
    for threads in args.threads:
        report_call_overhead(threads)
        for name in args.models:
            report_footprint(DynamicModel(args.directory, name), threads)
    return True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    prepare, requests, shapes, footprint = map(
        commands.add_parser, ("prepare", "requests", "shapes", "footprint")
    )
    for command, function, threads in (
        (prepare, prepare_libraries, None),
        (requests, benchmark_requests, REQUEST_THREADS),
        (shapes, benchmark_shapes, DEFAULT_THREADS),
        (footprint, benchmark_footprint, DEFAULT_THREADS),
    ):
        command.set_defaults(function=function)
        command.add_argument("directory", metavar="DIR", type=Path)
        command.add_argument("--threads", nargs="+", type=int, default=threads)
    for command, choices, default in (
        (prepare, INPUT_RANGES, list(INPUT_RANGES)),
        (shapes, SHAPE_MODELS, SHAPE_MODELS),
        (footprint, INPUT_RANGES, [REQUEST_MODEL, "resnet50_dynamic"]),
    ):
        command.add_argument("--models", nargs="+", choices=choices, default=default)
    for command in (prepare, shapes):
        command.add_argument("--count", type=int, default=SHAPE_COUNT, help="shapes per model")
    prepare.add_argument("--only", choices=["static", "dynamic"], help="build only these libraries")
    requests.add_argument("--count", type=int, default=200, help="number of requests")
    requests.add_argument("--rounds", type=int, default=2, help="passes over the requests")
    shapes.add_argument("--rounds", type=int, default=3, help="interleaved rounds per shape")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    if not arguments.function(arguments):
        sys.exit("an output differs from ONNX Runtime's by more than the tolerance")
