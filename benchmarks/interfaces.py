"""Time every command and public call, on a tiny model, a real one and one ten times its size.

    python -m benchmarks.interfaces [DIR/resnet50] [--times 10] [--threads 2] [--groups commands]

The large model is `--times` copies of the real one: each has its own weights, and feeds the next.
Prints a Markdown table of single wall-clock measurements. Command times include Python's startup.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.build_time import SHAPE, make_residual_block, make_sequential_model
from tests.support.autotune.lab import KEY, Lab

TUNING_SECONDS = 30
COMMANDS = {
    "--help": "--help",
    "demo": "demo --threads {threads}",
    "compile": "compile {model} -o m.so",
    "compile, cached": "compile {model} -o m.so",
    "run m.so": "run m.so --inputs in.npz --outputs out.npz",
    "run m.onnx, cached": "run {model} --inputs in.npz",
    "bench --runs 10": "bench m.so --inputs in.npz --runs 10",
    "profile --runs 10": "profile m.so --inputs in.npz --runs 10",
    "profile --html": "profile m.so --inputs in.npz --runs 10 --html p.html",
    "explain": "explain {model}",
    "explain --kernel 0": "explain {model} --kernel 0",
    "compare, cached": "compare {model} --inputs in.npz",
    "quantize, 1 sample": "quantize {model} --samples in.npz -o q.so",
    "tune --seconds {seconds}": "tune {model} --log m.jsonl --seconds {seconds}",
    "log": "log m.jsonl",
    "compile --log": "compile {model} --log m.jsonl -o t.so",
    "boards": "boards --tracker {tracker}",
    "run m.so --key": "run m.so --inputs in.npz --tracker {tracker} --key {key}",
    "certificate": "certificate --replace",
}


def repeat_model(model: onnx.ModelProto, copy_count: int) -> onnx.ModelProto:
    """Concatenate `copy_count` copies of `model`, each with distinct weights.

    Each copy reads the input plus the mean of the previous copy's output, so none is dead code.
    """
    graph, nodes, weights = model.graph, [], []
    input_name, output_name = graph.input[0].name, graph.output[0].name
    for copy in range(copy_count):
        part = onnx.compose.add_prefix_graph(graph, f"{copy}/")
        if copy:
            nodes.append(
                helper.make_node(
                    "ReduceMean", [f"{copy - 1}/{output_name}"], [f"mean {copy}"], keepdims=0
                )
            )
        operands = [input_name, f"mean {copy}"][: 1 + bool(copy)]
        nodes += [helper.make_node("Sum", operands, [f"{copy}/{input_name}"]), *part.node]
        for tensor in part.initializer:
            array = numpy_helper.to_array(tensor)
            array = (
                array * np.float32(1 + copy / 1024)
                if array.dtype == np.float32 and array.ndim > 1
                else array
            )
            weights.append(numpy_helper.from_array(array, tensor.name))
    repeated = helper.make_graph(nodes, "repeated", graph.input[:1], part.output[:1], weights)
    return helper.make_model(repeated, opset_imports=model.opset_import)


def time_action(action: Callable[[], object]) -> str:
    start = time.perf_counter()
    try:
        action()
    except Exception as error:
        print(f"failed: {getattr(error, 'stderr', None) or error}", file=sys.stderr)
        return "failed"
    seconds = time.perf_counter() - start
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def list_commands(
    directory: Path, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], object]]]:
    with Lab(directory) as lab:
        os.environ["LOOPWRIGHT_CACHE"] = str(directory / "commands")
        values = vars(args) | {"model": f"m.onnx --threads {args.threads}", "key": KEY}
        for name, line in COMMANDS.items():
            if name == "boards":
                yield "loopwright tracker, until it listens", lab.start_tracker
                yield "the board agent, until it registers", lab.start_board
            command = [
                sys.executable,
                "-m",
                "loopwright",
                *line.format(**values, tracker=lab.address).split(),
            ]
            options = {"cwd": directory, "check": True, "capture_output": True, "text": True}
            if name == "demo":  # It must not populate the cache that later commands use.
                options["env"] = os.environ | {"LOOPWRIGHT_CACHE": "off"}
            yield (
                f"loopwright {name.format(**values)}",
                lambda w=command, o=options: subprocess.run(w, **o),
            )


def list_api_calls(
    directory: Path, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], object]]]:
    os.environ["LOOPWRIGHT_CACHE"] = str(directory / "calls")
    import autotune
    import loopwright_runtime
    import relay_like

    feeds, path, results = dict(np.load(directory / "in.npz")), directory / "call.so", {}
    options, log = {"threads": args.threads}, directory / "call.jsonl"
    steps = {
        "from_onnx": lambda: relay_like.from_onnx(directory / "m.onnx"),
        "str(mod)": lambda: str(results["from_onnx"][0]),
        "evaluate": lambda: relay_like.evaluate(*results["from_onnx"], feeds),
        "build": lambda: relay_like.build(*results["from_onnx"], **options),
        "build, cached": lambda: relay_like.build(*results["from_onnx"], **options),
        "export_library": lambda: results["build"].export_library(path),
        "Library.load": lambda: results["build"].load(**options).close(),
        "read_description": lambda: loopwright_runtime.read_description(path),
        "load": lambda: loopwright_runtime.load(path, **options),
        "Model.run, first": lambda: results["load"].run(feeds),
        "Model.run": lambda: results["load"].run(feeds),
        "Model.time(runs=10)": lambda: results["load"].time(feeds, runs=10),
        "Model.profile(runs=10)": lambda: results["load"].profile(feeds, runs=10),
        "Model.close": lambda: results["load"].close(),
        "explain": lambda: relay_like.explain(*results["from_onnx"], **options),
        "compare, cached": lambda: relay_like.compare(results["explain"], feeds),
        "quantize, 1 sample": lambda: relay_like.quantize(*results["from_onnx"], [feeds]),
        f"tune(seconds={args.seconds})": lambda: autotune.tune(
            *results["from_onnx"], log=log, seconds=args.seconds, **options
        ),
    }
    for name, step in steps.items():
        yield name, lambda name=name, step=step: results.update({name: step()})
        results.pop("build, cached", None)


def list_torch_calls(
    directory: Path, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the PyTorch calls, on `args.copies` copies of ResNet-50 or on one small convolution."""
    os.environ["LOOPWRIGHT_CACHE"] = str(directory / "torch")
    import timm
    import torch

    import relay_like

    class Repeated(torch.nn.ModuleList):
        def forward(self, x):
            y = self[0](x)
            for part in list(self)[1:]:
                y = part(x + y.mean())
            return y

    parts = [timm.create_model("resnet50") for _ in range(args.copies)]
    module = Repeated(parts or [torch.nn.Conv2d(SHAPE[1], SHAPE[1], 1)]).eval()
    x = torch.randn((1, 3, 224, 224) if parts else SHAPE)
    compiled = torch.compile(module, backend="loopwright", options={"threads": args.threads})
    with torch.no_grad():
        yield "from_pytorch", lambda: relay_like.from_pytorch(module, (x,))
        yield "torch.compile, first call", lambda: compiled(x)
        yield "torch.compile, next call", lambda: compiled(x)


def measure_group(group: Callable, directory: Path, args: argparse.Namespace) -> dict[str, str]:
    timings = {}
    for name, action in group(directory, args):
        timings[name] = time_action(action)
        print(f"{directory.name}: {name}: {timings[name]}", file=sys.stderr, flush=True)
    return timings


def measure_column(directory: Path, args: argparse.Namespace) -> dict[str, str]:
    """Measure one model's column of the table, running each group in a new process."""
    if args.copies:
        model, feeds = onnx.load(args.model / "model.onnx"), np.load(args.model / "input.npz")
        for declared in model.graph.input:
            for dim, size in zip(
                declared.type.tensor_type.shape.dim, feeds[declared.name].shape, strict=True
            ):
                dim.dim_value = size
        model = repeat_model(model, args.copies) if args.copies > 1 else model
    else:
        model, feeds = (
            make_sequential_model(make_residual_block, 4),
            {"input": np.ones(SHAPE, np.float32)},
        )
    onnx.save(model, directory / "m.onnx", save_as_external_data=args.copies > 1)
    np.savez(directory / "in.npz", **feeds)
    del model
    timings = {}
    for name in args.groups.split(","):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            timings |= pool.submit(measure_group, GROUPS[name], directory, args).result()
    return timings


GROUPS = {"commands": list_commands, "calls": list_api_calls, "torch": list_torch_calls}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, nargs="?", help="a directory from make_models.py")
    parser.add_argument("--times", type=int, default=10, help="1 omits the large model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=TUNING_SECONDS, help="tuning budget")
    parser.add_argument("--groups", default=",".join(GROUPS))
    args = parser.parse_args()
    columns = {}
    for copies in sorted({0, 1, args.times} if args.model else {0}):
        args.copies = copies
        title = (
            "tiny" if not args.copies else args.model.name + f" x{args.copies}" * (args.copies > 1)
        )
        with tempfile.TemporaryDirectory(prefix=f"{title}-") as name:
            columns[title] = measure_column(Path(name), args)
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in columns["tiny"]:
        print(f"| `{row}` | {' | '.join(times[row] for times in columns.values())} |")
