"""Export torchvision's detectors to ONNX, with their resizing and post-processing.

The weights are pseudo-random. Each prediction layer is rescaled on a photograph, so that
thousands of candidates reach non-maximum suppression. The exporter is TorchScript's,
because torch.export cannot trace the branch in torchvision's `batched_nms`.
"""

from pathlib import Path

import numpy as np
import skimage
import torch
import torchvision

from examples.detect_objects import SingleImageDetector

CLASS_COUNT = 91
# The standard deviation of a layer's output, and the margin of the background class's logit.
OUTPUT_STATISTICS = {
    "head.classification_head": (1.5, 12.0),
    "head.regression_head": (1.0, 0.0),
    "rpn.head.cls_logits": (2.0, 0.0),
    "rpn.head.bbox_pred": (0.3, 0.0),
    "roi_heads.box_predictor.cls_score": (2.0, 8.0),
    "roi_heads.box_predictor.bbox_pred": (1.0, 0.0),
}


def load_photograph(name: str) -> torch.Tensor:
    image = skimage.transform.resize(getattr(skimage.data, name)(), (480, 640))
    return torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1), np.float32))


def rescale_layer(layer: torch.nn.Module, deviation: float, margin: float) -> None:
    """On its next call, give the output of `layer` the standard `deviation` and a zero mean."""

    def rescale_weights(_: object, inputs: tuple[torch.Tensor]) -> None:
        handle.remove()
        layer.bias.zero_()
        output = layer(*inputs).transpose(0, 1).flatten(1)
        scale = deviation / (output - output.mean(1, keepdim=True)).std()
        layer.weight *= scale
        layer.bias -= scale * output.mean(1)
        layer.bias[::CLASS_COUNT] += margin

    handle = layer.register_forward_pre_hook(rescale_weights)


@torch.no_grad()
def make_detector(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    detector = torchvision.models.get_model(name, weights_backbone=None).eval()
    for path, layer in detector.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = None  # The next call sets its statistics.
            if path.endswith("bn3"):  # keeps a deep residual stack well conditioned
                layer.weight.fill_(0.2)
            elif "resnet" not in name:  # less clipping keeps a MobileNet well conditioned
                layer.bias.fill_(1.5)
        elif getattr(layer, "bias", None) is not None:
            for prefix, statistics in OUTPUT_STATISTICS.items():
                if path.startswith(prefix):
                    rescale_layer(layer, *statistics)
    names = ("astronaut", "coffee", "chelsea", "rocket") if "ssd" in name else ("astronaut",)
    detector([load_photograph(photograph) for photograph in names])
    return SingleImageDetector(detector).eval()


def write_detector(name: str, directory: Path) -> None:
    """Write model.onnx and input.npz to `directory`, for torchvision's model `name`."""
    image = load_photograph("astronaut")
    torch.onnx.export(
        make_detector(name), (image,), directory / "model.onnx", dynamo=False,
        input_names=["image"], output_names=["boxes", "scores", "labels"],
    )  # fmt: skip
    np.savez(directory / "input.npz", image=image.numpy())
