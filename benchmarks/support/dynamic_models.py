"""The models of the dynamic-shape benchmarks: their ranges, inputs and prebuilt libraries."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import loopwright_runtime
from benchmarks.race import Feeds, Run

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """The multiples of `step` from `min` to `max` inclusive."""

    min: int
    max: int
    typical: int
    step: int = 1

    def sample_size(self, rng: Random) -> int:
        """Return a log-uniform random size in this range."""
        low, high = self.min // self.step, self.max // self.step + 1
        return self.step * int(low * math.exp(rng.random() * math.log(high / low)))

    def make_dim(self) -> Any:
        from tir import Dim  # Imported lazily, so that engine processes do not load the compiler.

        dim = Dim(self.min // self.step, self.max // self.step, self.typical // self.step)
        return dim if self.step == 1 else self.step * dim


_IMAGE = (Range(1, 8, 1), 3, Range(32, 640, 224), Range(32, 640, 224))
_UNET_SIDE = Range(32, 512, 256, step=16)

# All inputs of a model have the same shape.
INPUT_RANGES: dict[str, tuple[int | Range, ...]] = {
    "minilm": (Range(1, 32, 1), Range(1, 512, 64)),
    "resnet50_dynamic": _IMAGE,
    "mobilenet_v2_dynamic": _IMAGE,
    "unet_dynamic": (Range(1, 4, 1), 3, _UNET_SIDE, _UNET_SIDE),
    "vocoder_dynamic": (Range(1, 4, 1), 80, Range(8, 512, 128)),
}


@dataclass(frozen=True)
class DynamicModel:
    """The model `name` in `root`, the output directory of make_models.py."""

    root: Path
    name: str

    @property
    def onnx_path(self) -> Path:
        return self.root / self.name / "model.onnx"

    def get_shape(self, bound: str) -> Shape:
        """Return the input shape with each range at `bound`: "min", "typical" or "max"."""
        return tuple(
            getattr(axis, bound) if isinstance(axis, Range) else axis
            for axis in INPUT_RANGES[self.name]
        )

    def sample_shapes(self, count: int) -> list[Shape]:
        """Return the first `count` input shapes of this model's fixed pseudo-random sequence."""
        rng, axes = Random(self.name), INPUT_RANGES[self.name]
        return [
            tuple(axis.sample_size(rng) if isinstance(axis, Range) else axis for axis in axes)
            for _ in range(count)
        ]

    def make_feeds(self, shape: Shape) -> Feeds:
        """Tile or crop the sample inputs to `shape`, which keeps a realistic fraction of zeros."""
        with np.load(self.root / self.name / "input.npz") as samples:
            return {name: _tile_array(array, shape) for name, array in samples.items()}

    def get_library_path(self, threads: int, shape: Shape | None = None) -> Path:
        """Return the path of the static library for `shape`, or of the dynamic one for None."""
        label = "dynamic" if shape is None else format_shape(shape)
        return self.root / self.name / "libraries" / f"{label}-threads{threads}.so"

    def find_library(self, threads: int, shape: Shape | None = None) -> Path:
        """Return `get_library_path`, or exit if `prepare` has not built that library."""
        path = self.get_library_path(threads, shape)
        if not path.exists():
            sys.exit(f"{path} is missing: run `prepare` with the same --threads and --count")
        return path

    def build_library(self, path: Path, threads: int, shape: Shape | None = None) -> None:
        """Write the static library for `shape`, or the dynamic one for None, to `path`."""
        import relay_like

        dimensions = shape or tuple(
            axis.make_dim() if isinstance(axis, Range) else axis for axis in INPUT_RANGES[self.name]
        )
        with np.load(self.root / self.name / "input.npz") as samples:
            shapes = dict.fromkeys(samples, dimensions)
        path.parent.mkdir(exist_ok=True)
        mod, params = relay_like.from_onnx(self.onnx_path, shape=shapes)
        relay_like.build(mod, params, threads=threads).export_library(path)


def _tile_array(array: np.ndarray, shape: Shape) -> np.ndarray:
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return np.ascontiguousarray(array)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def load_library(path: Path, threads: int) -> Run:
    model = loopwright_runtime.load(path, threads)
    return lambda feeds: model.run(feeds)[0]
