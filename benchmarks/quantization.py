"""Compare loopwright's and ONNX Runtime's static quantizers by their error against the float model.

    python -m benchmarks.quantization DIR/resnet18 [DIR/resnet50 ...] [--crops 200] [--cache DIR]

Both calibrate on the same crops of some photographs, and are tested on crops of others. ONNX
Runtime gets per-channel int8 weights, uint8 activations and each of its calibration methods that
`--methods` names. The logit error is the norm of the difference over the norm of the float logits.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import skimage
from PIL import Image

import relay_like
from benchmarks.make_models import quantize_static
from benchmarks.race import create_onnxruntime_session
from loopwright.io.images import IMAGENET_MEAN, IMAGENET_STD

CALIBRATION_PHOTOS = ("astronaut", "rocket", "hubble_deep_field", "immunohistochemistry", "coins")
HELD_OUT_PHOTOS = ("chelsea", "coffee", "camera", "stereo_motorcycle", "brick", "grass", "clock")
CALIBRATION_CROPS = 40
SIZE = 224


def make_random_crops(photos: tuple[str, ...], count: int) -> np.ndarray:
    """Return `count` pseudo-random square crops of `photos`, mirrored with probability 0.5.

    A crop's side is at least a third of the photograph's shorter side.
    """
    rng, crops = np.random.default_rng(0), []
    loaded = [getattr(skimage.data, name)() for name in photos]
    images = [Image.fromarray(x[0] if isinstance(x, tuple) else x).convert("RGB") for x in loaded]
    for index in range(count):
        image = images[index % len(images)]
        side = int(min(image.size) * rng.uniform(1 / 3, 1))
        left, top = (int(rng.integers(extent - side + 1)) for extent in image.size)
        crop = np.asarray(image.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))
        crops.append(crop[:, :: rng.choice([1, -1])])
    normalized = (np.stack(crops) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2)[:, None], np.float32)


def compute_onnxruntime_logits(model: Path, images: np.ndarray) -> np.ndarray:
    session = create_onnxruntime_session(model, 1, exact_accumulation=True)
    return np.concatenate([session.run(None, {"input": image})[0] for image in images])


def compute_onnxruntime_int8_logits(
    model: Path, method: str, samples: np.ndarray, images: np.ndarray
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        quantize_static(model, Path(directory, "int8.onnx"), samples, method)
        return compute_onnxruntime_logits(Path(directory, "int8.onnx"), images)


def load_or_compute(file: Path | None, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if file is None:
        return compute()
    if not file.exists():
        np.save(file, compute())
    return np.load(file)


def compare_quantizers(model_directory: Path, args: argparse.Namespace) -> None:
    samples, images = (
        make_random_crops(CALIBRATION_PHOTOS, CALIBRATION_CROPS),
        make_random_crops(HELD_OUT_PHOTOS, args.crops),
    )
    path = model_directory / "model.onnx"

    def load_baseline(label: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return load_or_compute(
            args.cache and args.cache / f"{model_directory.name}-{label}-{args.crops}.npy", compute
        )

    def print_row(label: str, logits: np.ndarray, suffix: str = "") -> None:
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        agreement = np.mean(logits.argmax(1) == expected.argmax(1))
        scores = f"error {error:.4f}   top-1 agreement {agreement:6.1%}"
        print(f"{model_directory.name:14}{label:26}{scores}{suffix}", flush=True)

    expected = load_baseline("float", partial(compute_onnxruntime_logits, path, images))
    for method in args.methods.split(","):
        logits = load_baseline(
            method, partial(compute_onnxruntime_int8_logits, path, method, samples, images)
        )
        print_row(f"onnxruntime {method}", logits)
    imported = relay_like.from_onnx(path)
    baseline = relay_like.build(*imported, threads=1).load(1)
    for estimator in args.estimators.split(","):
        feeds = ({"input": image} for image in samples)
        quantized = relay_like.quantize(*imported, feeds, estimator=estimator)
        model = relay_like.build(*quantized, threads=1).load(1)
        logits = np.concatenate([model.run({"input": image})[0] for image in images])
        rounds = [
            [loaded.time({"input": image}, runs=5).best for loaded in (model, baseline)]
            for image in images[:7]
        ]
        int8, fp32 = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print_row(f"loopwright {estimator}", logits, f"   {int8:.2f} ms (fp32: {fp32:.2f} ms)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--crops", type=int, default=200)
    parser.add_argument("--estimators", default="mse")
    parser.add_argument("--methods", default="MinMax", help="of MinMax, Percentile and Entropy")
    parser.add_argument("--cache", type=Path, help="a cache directory for ONNX Runtime's logits")
    arguments = parser.parse_args()
    for model_directory in arguments.directories:
        compare_quantizers(model_directory, arguments)
