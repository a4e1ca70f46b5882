"""The networks that zoo.py checks. PyTorch networks have a factory, to test both importers.

Transformers, ResNet-50 and MobileNetV2 are pretrained. The rest have pseudo-random weights,
with batch norms fitted to the sample photographs.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
import torchvision
import transformers
from onnx import numpy_helper
from torch import nn

from benchmarks.make_models import (
    export_model,
    fit_batch_norms,
    load_photographs,
    tokenize_text,
    write_minilm,
)
from benchmarks.support.architectures import make_unet

Network = tuple[nn.Module, np.ndarray]  # A module, and its one input.

LIGHT_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
LIGHT_MODELS = (
    "bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet",
    "squeezenet", "vgg19", "zfnet512",
)  # fmt: skip


class FirstOutput(nn.Module):
    """A wrapper that returns the first tensor of `model`'s output mapping."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(input).values()))


def make_random_network(
    factory: Callable[[], nn.Module], size: int = 224, batch: int = 1
) -> Network:
    torch.manual_seed(0)
    model = factory()
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # initialized near zero, which would mask errors
            nn.init.constant_(parameter, 0.2)
    fit_batch_norms(model, load_photographs(128))
    return model.eval(), make_images(size, batch)


def make_torchvision_network(name: str, size: int = 224, batch: int = 1) -> Network:
    return make_random_network(partial(torchvision.models.get_model, name), size, batch)


def load_pretrained_network(name: str, size: int = 224, batch: int = 1) -> Network:
    return timm.create_model(name, pretrained=True).eval(), make_images(size, batch)


def make_images(size: int, batch: int = 1) -> np.ndarray:
    return np.resize(load_photographs(size), (batch, 3, size, size))


def load_hub_model(class_name: str, repo: str, **settings: object) -> nn.Module:
    return getattr(transformers, class_name).from_pretrained(repo, dtype=torch.float32, **settings)


def load_text_network(class_name: str, repo: str, **settings: object) -> Network:
    return FirstOutput(load_hub_model(class_name, repo, **settings)).eval(), tokenize_text(
        repo, 128
    )["input_ids"]


def make_chirp(seconds: int) -> np.ndarray:
    time = np.arange(16_000 * seconds, dtype=np.float32) / 16_000
    return np.sin(2 * np.pi * (100 + 60 * time) * time)


def load_vit() -> Network:
    model = load_hub_model("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return FirstOutput(model).eval(), make_images(224)


def load_whisper_encoder() -> Network:
    repo = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repo)
    features = extractor(make_chirp(30), sampling_rate=16_000, return_tensors="np").input_features
    return FirstOutput(load_hub_model("AutoModel", repo).encoder).eval(), features


def load_wav2vec2() -> Network:
    model = load_hub_model("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    return FirstOutput(model).eval(), make_chirp(2)[None]


def make_deeplab() -> nn.Module:
    name = "deeplabv3_mobilenet_v3_large"
    return FirstOutput(torchvision.models.get_model(name, weights_backbone=None))


MODULES: dict[str, Callable[[], Network]] = {
    "efficientnet_b0": partial(make_torchvision_network, "efficientnet_b0"),
    "mobilenet_v3": partial(make_torchvision_network, "mobilenet_v3_large"),
    "convnext_tiny": partial(make_torchvision_network, "convnext_tiny"),
    "regnet_y_800mf": partial(make_torchvision_network, "regnet_y_800mf"),
    "densenet121": partial(make_torchvision_network, "densenet121"),
    "unet": partial(make_random_network, partial(make_unet, 32), 256),
    "vit_b_16": load_vit,
    "distilbert": partial(load_text_network, "AutoModel", "distilbert/distilbert-base-uncased"),
    "gpt2": partial(
        load_text_network, "AutoModelForCausalLM", "openai-community/gpt2", use_cache=False
    ),
    "whisper_encoder": load_whisper_encoder,
    "swin_t": partial(make_torchvision_network, "swin_t"),
    "deeplab_v3": partial(make_random_network, make_deeplab, 320),
    "wav2vec2": load_wav2vec2,
    "t5_encoder": partial(
        load_text_network, "T5EncoderModel", "google-t5/t5-small", attn_implementation="eager"
    ),
    "smollm2": partial(
        load_text_network,
        "AutoModelForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        use_cache=False,
    ),
}
VARIANTS: dict[str, Callable[[], Network]] = {
    "resnet34": partial(make_torchvision_network, "resnet34"),
    "resnext50": partial(make_torchvision_network, "resnext50_32x4d"),
} | {
    f"{name}_{suffix}": partial(factory, size, batch)
    for name, factory in {
        "resnet50": partial(load_pretrained_network, "resnet50.a1_in1k"),
        "mobilenet_v2": partial(load_pretrained_network, "mobilenetv2_100.ra_in1k"),
        "shufflenet_v2": partial(make_torchvision_network, "shufflenet_v2_x1_0"),
    }.items()
    for suffix, size, batch in (("batch8", 224, 8), ("160px", 160, 1), ("320px", 320, 1))
}


def write_module(factory: Callable[[], Network], directory: Path) -> None:
    export_model(*factory(), directory)


def write_light_model(name: str, directory: Path) -> None:
    """Write ONNX's light model `name`, randomizing its uniform weights, which would mask errors."""
    model = onnx.load(LIGHT_DIRECTORY / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constant_shapes = {
        n.output[0]: n.input[0] for n in graph.node if n.op_type == "ConstantOfShape"
    }
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    for weight, shape in constant_shapes.items():
        size = tuple(initializers.pop(shape))
        if (fan_in := np.prod([n for n in size if n > 1][1:])) > 1:
            initializers[weight] = (
                rng.standard_normal(size, np.float32) * (2 / fan_in.item()) ** 0.5
            )
        elif _is_scale(weight, nodes):
            initializers[weight] = rng.uniform(0.7, 1.1, size).astype(np.float32)
        else:
            initializers[weight] = 0.1 * rng.standard_normal(size, np.float32)
    (image,) = (
        x
        for x in graph.input
        if x.name not in initializers and x.name not in constant_shapes.values()
    )
    feeds = {image.name: make_images(224)}

    def assemble_model(body: list[onnx.NodeProto]) -> onnx.ModelProto:
        weights = [numpy_helper.from_array(value, key) for key, value in initializers.items()]
        output = onnx.helper.make_tensor_value_info(body[-1].output[0], 1, None)
        outputs = graph.output if body is nodes else [output]
        rebuilt = onnx.helper.make_graph(body, name, [image], outputs, weights)
        return onnx.helper.make_model(rebuilt, opset_imports=model.opset_import, ir_version=7)

    if nodes[-1].op_type == "Softmax":  # Large logits would give the same one-hot for any error.
        session = onnxruntime.InferenceSession(assemble_model(nodes[:-1]).SerializeToString())
        last = [
            weight for node in nodes for weight in node.input[1:2] if weight in constant_shapes
        ][-1]
        initializers[last] = initializers[last] / session.run(None, feeds)[0].std()
    onnx.save(assemble_model(nodes), directory / "model.onnx")
    np.savez(directory / "input.npz", **feeds)


def _is_scale(name: str, nodes: list[onnx.NodeProto]) -> bool:
    """Return whether vector `name` is a multiplier or a variance, rather than a bias or a mean."""
    node = next(node for node in nodes if name in node.input)
    if node.op_type == "Unsqueeze":
        return _is_scale(node.output[0], nodes)
    if node.op_type == "BatchNormalization":
        return name in (node.input[1], node.input[4])
    return node.op_type == "Mul"


WRITERS: dict[str, Callable[[Path], None]] = {
    **{f"light_{name}": partial(write_light_model, name) for name in LIGHT_MODELS},
    **{name: partial(write_module, factory) for name, factory in (MODULES | VARIANTS).items()},
    **{f"minilm_{n}": partial(write_minilm, "model.onnx", length=n) for n in (16, 512)},
}
