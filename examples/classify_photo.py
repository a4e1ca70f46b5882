"""Compile the published ResNet-18 from PyTorch, and print a photograph's top three labels.

    pip install '.[torch]' timm
    python examples/classify_photo.py cat.jpg

The first run downloads the weights (47 MB) from Hugging Face.
"""

import argparse

import numpy as np
import timm
from PIL import Image, ImageOps

import relay_like


def classify_photo(photo: Image.Image) -> list[tuple[str, float]]:
    """Return the three most probable labels for `photo`, with their probabilities."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = preprocess(photo)[None]

    mod, params = relay_like.from_pytorch(network, (batch,))
    model = relay_like.build(mod, params, target="llvm").load()
    (logits,) = model.run({model.inputs[0].name: batch.numpy()})

    exponentials = np.exp(logits[0] - logits.max())
    get_label = timm.data.ImageNetInfo().index_to_description
    probabilities = exponentials / exponentials.sum()
    return [(get_label(index), probabilities[index]) for index in np.argsort(-probabilities)[:3]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", help="a JPEG, a PNG or another image that Pillow reads")
    path = parser.parse_args().photo
    try:
        with Image.open(path) as source:
            photo = ImageOps.exif_transpose(source)  # Apply the EXIF orientation.
        if photo.mode.startswith("I;16"):  # `convert` would clip it to white.
            photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
        photo = photo.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the photograph: {error}")
    for label, probability in classify_photo(photo):
        print(f"{probability:6.1%}  {label}")


if __name__ == "__main__":
    main()
