"""Measure how build time scales with the node count, and the effect of the compile cache.

    python -m benchmarks.build_time [DIR/resnet50/model.onnx] [--nodes 1000,5000,10000]

Each measurement is a new process's time to import a model, build it and write the library.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

BUILD_SCRIPT = """import sys, relay_like
relay_like.build(*relay_like.from_onnx(sys.argv[1])).export_library(sys.argv[2])"""
SHAPE = (1, 16, 8, 8)


def make_residual_block(x: str, weight: str) -> list[tuple[str, list[str]]]:
    """Return each node's operator and input names, where "" is the previous node's output."""
    return [("Conv", [x, weight]), ("Relu", [""]), ("Mul", ["", x]), ("Add", ["", x])]


def make_elementwise_block(x: str, weight: str) -> list[tuple[str, list[str]]]:
    return [("Mul", [x, weight]), ("Tanh", [""]), ("Add", ["", x]), ("Relu", [""])]


def make_dense_block(x: str, weight: str) -> list[tuple[str, list[str]]]:
    """Return a block that also reads the model's input, so that it has thousands of consumers."""
    return [("Concat", [x, "input"]), ("Conv", ["", weight]), ("Softmax", [""]), ("Add", ["", x])]


WEIGHT_SHAPES = {
    make_residual_block: (16, 16, 1, 1),
    make_elementwise_block: (16, 1, 1),
    make_dense_block: (16, 32, 1, 1),
}


def make_sequential_model(make_block, node_count: int) -> onnx.ModelProto:
    rng, nodes, weights, previous = np.random.default_rng(0), [], [], "input"
    while len(nodes) < node_count:
        weights.append(
            numpy_helper.from_array(rng.random(WEIGHT_SHAPES[make_block], "f"), f"w{len(nodes)}")
        )
        for operator, inputs in make_block(previous, weights[-1].name):
            attributes = {"axis": 1} if operator == "Concat" else {}
            operands, previous = [name or previous for name in inputs], f"v{len(nodes)}"
            nodes.append(helper.make_node(operator, operands, [previous], **attributes))
    inputs_and_outputs = (
        [helper.make_tensor_value_info(name, 1, SHAPE)] for name in ("input", previous)
    )
    graph = helper.make_graph(nodes, "chain", *inputs_and_outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def time_build(model: Path, output_directory: Path, cache: str) -> tuple[float, str]:
    """Build `model` in a subprocess. Return its CPU seconds, and its wall and CPU time as text."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-c", BUILD_SCRIPT, model, output_directory / "model.so"]
    subprocess.run(command, check=True, env=os.environ | {"LOOPWRIGHT_CACHE": cache})
    cpu_seconds = sum(os.times()[2:4]) - before
    return cpu_seconds, f"{time.perf_counter() - start:6.2f} s ({cpu_seconds:.2f} s of CPU)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, nargs="?", help="an ONNX file to build twice")
    parser.add_argument("--nodes", default="1000,5000,10000")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for label in ("first", "second") if args.model else ():
            print(f"{label:7}build  {time_build(args.model, Path(name), name)[1]}", flush=True)
        for make_block in WEIGHT_SHAPES:
            for count in map(int, filter(None, args.nodes.split(","))):
                onnx.save(
                    make_sequential_model(make_block, count), path := Path(name, "model.onnx")
                )
                seconds, text = time_build(path, Path(name), "off")
                rate = f"{1e3 * seconds / count:.2f} ms a node"
                print(
                    f"{make_block.__name__.removeprefix('make_'):18}{count:6} nodes {text}  {rate}",
                    flush=True,
                )
