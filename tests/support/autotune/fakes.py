"""Small kernels and models to tune, and a fake device with scripted timings."""

import time
from concurrent.futures import Executor, Future

import numpy as np

import relay_like
import tir
from autotune import Device
from autotune.measurement.device import Hardware
from loopwright_runtime.measurement.trial import Result
from relay_like import ops


def make_scale_schedule(tile, fault="none", size=256):
    """Return a schedule that triples its input. `fault` makes it "wrong" or "illegal"."""
    x = tir.placeholder("x", (size,))
    y = tir.compute("y", (size,), lambda i: x[i] * (0 if fault == "wrong" else 3))
    s = tir.schedule([x], [y])
    (i,) = s.loops(y)
    return s.split(i, -1 if fault == "illegal" else tile).vectorize(i.inner)


def make_network(rows=4, depth=16, tail=True, seed=0):
    """Return a module with a matmul on sparse activations, and a softmax if `tail`."""
    weight = np.random.default_rng(seed).standard_normal((depth, 16), np.float32)
    x = relay_like.var("x", (rows, depth))
    y = ops.matmul(ops.relu(x), relay_like.const(weight))
    return relay_like.Module.of([x], [ops.softmax(y, 1) if tail else y], ["y"])


class InlineExecutor(Executor):
    def submit(self, fn, /, *args, **kwargs):
        future = Future()
        future.set_result(fn(*args, **kwargs))
        return future


class FakeDevice(Device):
    """A device where `get_seconds(configuration_text, trial)` returns each round's time.

    It may return the `Result` of a failure instead.
    """

    shares_compiler_cores = True

    def __init__(
        self,
        get_seconds=lambda text, trial: 1e-3,
        measure_model=None,
        target="llvm",
        delay_seconds=0.0,
    ):
        self.get_seconds, self.measure_model, self.target, self.delay_seconds = (
            get_seconds,
            measure_model,
            target,
            delay_seconds,
        )
        self.trials, self.blobs, self.closed = [], {}, False

    def open(self):
        return Hardware(self.target, 2)

    def measure_trial(self, trial, blobs, deadline, pinned=False):
        self.trials.append((trial, pinned))
        self.blobs |= {name: bytes(blobs[name]) for name in trial.blobs}
        time.sleep(self.delay_seconds)
        if trial.by_kernel:
            return (
                self.measure_model(trial, blobs)
                if self.measure_model
                else Result("failed", "not timed here")
            )
        rounds = [
            [self.get_seconds(text, trial) for text in list_configuration_texts(trial)]
            for _ in range(trial.rounds)
        ]
        failure = next((value for value in rounds[0] if isinstance(value, Result)), None)
        return failure or Result("ok", seconds=tuple(zip(*rounds, strict=True)))

    def close(self):
        self.closed = True


def list_configuration_texts(trial):
    return [candidate.entry.partition(" ")[2] for candidate in trial.candidates]
