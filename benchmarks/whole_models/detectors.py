"""Time torchvision's detectors, with their post-processing, against ONNX Runtime.

    python -m benchmarks.whole_models.detectors DIR [--model ssdlite]

The weights are pseudo-random: see detector_models.py. The error is that of the detections' scores
and boxes, each of which is compared with the nearest one that has the same label.
"""

import sys
from functools import partial

import numpy as np

from benchmarks.whole_models import harness

DETECTORS = {
    "ssdlite": "ssdlite320_mobilenet_v3_large",
    "faster_rcnn_mobilenet": "fasterrcnn_mobilenet_v3_large_fpn",
    "faster_rcnn_resnet50": "fasterrcnn_resnet50_fpn",
}
MAX_ERROR = 1e-3


def compute_detection_error(actual: harness.Arrays, expected: harness.Arrays) -> float:
    """Return the largest distance from a detection to the other list's nearest, in any order."""
    if len(actual[0]) != len(expected[0]):
        return np.inf
    image_size = expected[0].max(initial=1)
    first, second = (
        np.column_stack([boxes / image_size, scores, labels])
        for boxes, scores, labels in (actual, expected)
    )
    distances = np.abs(first[:, None] - second).max(-1)
    return max(distances.min(axis, initial=np.inf).max(initial=0) for axis in (0, 1))


def main() -> int:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--model", choices=DETECTORS, nargs="+", default=list(DETECTORS))
    parser.set_defaults(rounds=3)
    args, errors = parser.parse_args(), []
    for name in args.model:
        directory = args.directory / name
        model_path, library_path = directory / "model.onnx", directory / "model.so"
        if not args.no_build:
            from benchmarks.make_models import ensure_model
            from benchmarks.whole_models.detector_models import write_detector

            ensure_model(name, args.directory, {name: partial(write_detector, DETECTORS[name])})
            harness.build_library(model_path, library_path, args.threads)
        requests = {name: dict(np.load(directory / "input.npz"))}
        errors.append(
            harness.compare_with_onnxruntime(
                model_path,
                library_path,
                requests,
                args.threads,
                args.rounds,
                compute_detection_error,
            )
        )
    return int(not np.max(errors) <= MAX_ERROR)


if __name__ == "__main__":
    sys.exit(main())
