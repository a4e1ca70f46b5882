"""Trials that succeed, crash or hang; fake boards; and a small network."""

import io
import threading
import time
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from loopwright_runtime import UserError
from loopwright_runtime.board.agent import Agent, describe_board
from loopwright_runtime.board.store import Store
from loopwright_runtime.board.worker import Worker
from loopwright_runtime.measurement.trial import (
    Candidate,
    ExpectedOutput,
    Result,
    Trial,
    compute_digest,
)
from loopwright_runtime.wire.calls import Connection
from loopwright_runtime.wire.credentials import BOARD
from tests.support.autotune.lab import TIMEOUT_SECONDS
from tir.linker.library import Address, Call, EntryPoint, Library, ObjectCode, TensorSpec
from tir.linker.toolchain import compile_c
from tir.target import Target

SIZE = 1000
X = np.arange(SIZE, dtype=np.float32)
_BODIES = {
    "twice": f"for (int i = 0; i < {SIZE}; i++) ((float *)a[1])[i] = 2 * ((float *)a[0])[i];",
    "crash": "*(volatile int *)8 = 0;",
    "endless": "for (volatile int on = 1; on;) {}",
}


@cache
def _compile_objects():
    target = Target.parse("llvm")
    source = "int {}(void **a, void *frame) {{ {} return 0; }}"
    return [
        ObjectCode(name, compile_c(source.format(name, body), target.architecture, libc=False))
        for name, body in _BODIES.items()
    ]


def make_library(weights=b"", **info):
    """Return a library with the entry points "main" (which doubles x), "crash" and "endless"."""
    x, y = ([TensorSpec(name, (SIZE,), "float32")] for name in "xy")
    entries = [
        EntryPoint(
            name.replace("twice", "main"), x, y, [Call(name, (Address("input"), Address("output")))]
        )
        for name in _BODIES
    ]
    return Library(Target.parse("llvm"), _compile_objects(), entries, weights, info)


@cache
def make_library_bytes(variant=0):
    file = io.BytesIO()
    make_library(variant=f"{variant:08}").write(file)
    return file.getvalue()


def make_trial(entry="main", variant=0, timeout=TIMEOUT_SECONDS, **options):
    """Return a trial of `entry` and its blobs. Each `variant` has a different library digest."""
    blobs = [
        make_library_bytes().replace(b'"00000000"', b'"%08d"' % variant),
        X.tobytes(),
        (2 * X).tobytes(),
    ]
    library_digest, x, y = map(compute_digest, blobs)
    trial = Trial(
        (Candidate(library_digest, entry),), (x,), (ExpectedOutput(y),), timeout=timeout, **options
    )
    return trial, dict(zip((library_digest, x, y), blobs, strict=True))


def measure_sample(device, *arguments, pinned=False, **options):
    return device.measure_trial(
        *make_trial(*arguments, **options), time.monotonic() + TIMEOUT_SECONDS, pinned
    )


class FakeWorker(Worker):
    """Sleeps for a trial's `seconds`. The result's `error` is the board's name."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def run_job(self, job, attached, cached, output, should_interrupt):
        seconds = Trial.from_json(job.arguments).seconds
        time.sleep(seconds)
        return Result("ok", self.name, ((seconds,),)).to_json()


def start_fake_board(lab, key, name, worker=None, **changes):
    """Run a real agent with a fake `worker` in a thread.

    Closing the returned connection stops it.
    """
    connection = Connection(lab.address, BOARD)
    board = describe_board(key, name=name)
    for field, value in changes.items():
        setattr(board, field, value)
    store = Store(lab.directory / "simulated" / key / name, 1 << 30)
    agent = Agent(connection, board, store, worker or FakeWorker(name))

    def run_agent():
        with suppress(UserError):
            agent.serve_leases()

    threading.Thread(target=run_agent, daemon=True).start()
    return connection


def save_network(path, channels=8, pixels=10):
    """Save two convolutions and a classifier to `path`, and return feeds for them."""
    random = np.random.default_rng(0)
    shapes = {
        "w1": (channels, 3, 3, 3),
        "w2": (2 * channels, channels, 1, 1),
        "w3": (2 * channels, 10),
    }
    weights = [
        numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["c"]),
        helper.make_node("Relu", ["c"], ["d"]),
        helper.make_node("GlobalAveragePool", ["d"], ["e"]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("MatMul", ["f", "w3"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 3, pixels, pixels))
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (1, 10))
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return {"x": random.normal(size=(1, 3, pixels, pixels)).astype(np.float32)}
