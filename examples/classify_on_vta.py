"""Run the published ResNet-18 on the simulated VTA, and print the top five labels and the counters.

    pip install '.[torch]' timm
    python examples/classify_on_vta.py cat.jpg

The first run downloads the weights (47 MB) from Hugging Face.
"""

import argparse

import numpy as np
import timm
from PIL import Image, ImageOps

import relay_like

TARGET = "llvm -accelerator=vta"


def classify_photo(photo: Image.Image) -> tuple[list[tuple[str, float]], dict[str, int]]:
    """Return the top five labels for `photo` with their probabilities, and the counters."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batch = preprocess(photo)[None]
    mod, params = relay_like.from_pytorch(network, (batch,))
    name = mod.main.params[0].name

    # A deployment calibrates on a few dozen typical inputs. This has only the one photograph.
    variants = (photo, ImageOps.mirror(photo), ImageOps.crop(photo, min(photo.size) // 5))
    samples = [{name: preprocess(variant)[None].numpy()} for variant in variants]
    mod, params = relay_like.quantize(mod, params, samples, target=TARGET)
    model = relay_like.build(mod, params, TARGET).load()
    (logits,) = model.run({name: batch.numpy()})

    exponentials = np.exp(logits[0] - logits.max())
    probabilities = exponentials / exponentials.sum()
    get_label = timm.data.ImageNetInfo().index_to_description
    labels = [(get_label(index), probabilities[index]) for index in np.argsort(-probabilities)[:5]]
    return labels, model.get_counters()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", help="a JPEG, a PNG or another 8-bit image that Pillow reads")
    try:
        with Image.open(parser.parse_args().photo) as source:
            photo = ImageOps.exif_transpose(source).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the photograph: {error}")
    labels, counters = classify_photo(photo)
    for label, probability in labels:
        print(f"{probability:6.1%}  {label}")
    print("\nsimulated counters")
    for name, value in counters.items():
        print(f"{value:12,}  {name}")


if __name__ == "__main__":
    main()
