"""Compile a torchvision detector with its post-processing, and draw its boxes on a photograph.

    pip install '.[torch]' torchvision
    python examples/detect_objects.py street.jpg boxes.png

The first run downloads the weights (14 MB for the default SSDlite) from pytorch.org.
"""

import argparse
import io

import numpy as np
import onnx
import torch
import torchvision
from PIL import Image, ImageDraw, ImageOps

import relay_like

MODELS = (
    "ssdlite320_mobilenet_v3_large",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_resnet50_fpn",
)


class SingleImageDetector(torch.nn.Module):
    """Maps one [3, H, W] image to the boxes, scores and labels that `detector` finds."""

    def __init__(self, detector: torch.nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (detections,) = self.detector([image])
        return detections["boxes"], detections["scores"], detections["labels"]


def detect_objects(photo: Image.Image, model_name: str) -> list[tuple[list[float], float, str]]:
    """Return the box, the score and the label of each object in `photo`, by decreasing score."""
    weights = torchvision.models.get_model_weights(model_name).DEFAULT
    detector = SingleImageDetector(torchvision.models.get_model(model_name, weights=weights)).eval()
    image = weights.transforms()(photo)

    # torch.export cannot trace torchvision's post-processing, so this uses TorchScript's exporter.
    exported = io.BytesIO()
    torch.onnx.export(detector, (image,), exported, input_names=["image"], dynamo=False)
    mod, params = relay_like.from_onnx(onnx.load_from_string(exported.getvalue()))
    model = relay_like.build(mod, params, target="llvm").load()

    boxes, scores, labels = model.run({"image": np.ascontiguousarray(image.numpy())})
    names = [weights.meta["categories"][label] for label in labels]
    return list(zip(boxes.tolist(), scores.tolist(), names, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", help="a JPEG, a PNG or another image that Pillow reads")
    parser.add_argument("output", help="the image to write")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--min-score", type=float, default=0.5)
    args = parser.parse_args()
    try:
        with Image.open(args.photo) as source:
            photo = ImageOps.exif_transpose(source)  # Apply the EXIF orientation.
        if photo.mode.startswith("I;16"):  # `convert` would clip it to white.
            photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
        photo = photo.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the photograph: {error}")
    try:
        detections = detect_objects(photo, args.model)
    except OSError as error:
        parser.error(f"cannot download the weights: {error}")
    canvas = ImageDraw.Draw(photo)
    for box, score, label in detections:
        if score >= args.min_score:
            print(f"{score:6.1%}  {label}  {[round(x) for x in box]}")
            canvas.rectangle(box, outline="red", width=2)
            canvas.text((box[0] + 4, box[1] + 2), f"{label} {score:.0%}", fill="red")
    try:
        photo.save(args.output)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {args.output}: {error}")


if __name__ == "__main__":
    main()
