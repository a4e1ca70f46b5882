"""Update the listings in docs/walkthrough.md: python scripts/generate_walkthrough.py

The page's prose is edited in place. Each listing is the fenced block that follows a
`<!-- generated: NAME -->` comment.
"""

import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import relay_like
import tir
from loopwright.reports.kernel_text import format_algorithm

OUTPUT_PATH = Path(__file__).parents[1] / "docs/walkthrough.md"
TARGET = "llvm -mcpu=x86-64-v3"
MODEL = """\
<ir_version: 10, opset_import: ["": 18]>
example (float[1, 3, 14, 14] image) => (float[1, 16, 1, 1] features) {
  [conv] convolved = Conv(image, weight)
  [scale] scaled = Mul(convolved, gain)
  [relu] rectified = Relu(scaled)
  [pool] features = GlobalAveragePool(rectified)
}"""
WEIGHT_SHAPES = {"weight": (16, 3, 3, 3), "gain": (16, 1, 1)}
KERNEL_INDEX = 0
EXCERPT_LINE_COUNT = 14
LISTING_PATTERN = re.compile(r"(<!-- generated: (\w+) -->\n```\w+\n).*?(?=^```$)", re.S | re.M)


def make_model() -> onnx.ModelProto:
    """Return `MODEL` with pseudo-random weights."""
    model, rng = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def extract_excerpt(code: str, marker: str, preceding_line_count: int) -> str:
    """Return an excerpt of `code` from `preceding_line_count` lines before the first `marker`."""
    lines = code.expandtabs().splitlines()
    start = next(index for index, line in enumerate(lines) if marker in line) - preceding_line_count
    return "\n".join(lines[start : start + EXCERPT_LINE_COUNT])


def generate_listings() -> dict[str, str]:
    """Return the text of each listing, by name."""
    explanation = relay_like.explain(*relay_like.from_onnx(make_model()), TARGET, threads=1)
    graphs = [graph for _, graph in explanation.graphs()]
    code = explanation.code(KERNEL_INDEX)
    llvm_ir = tir.llvm_ir(explanation.make_schedule(KERNEL_INDEX), TARGET)
    return {
        "onnx": MODEL,
        "imported": str(graphs[0]),
        "optimized": str(graphs[-1]),
        "program": explanation.format_program(),
        "definition": code["definition"],
        "configuration": format_algorithm(explanation.kernels[KERNEL_INDEX], True),
        "schedule": code["schedule"],
        "loops": code["loops"],
        "llvm": extract_excerpt(llvm_ir, "call <8 x float> @llvm.fm", 10),
        "assembly": extract_excerpt(code["assembly"], "vfmadd", 3),
    }


def generate_page() -> str:
    """Return the text of `OUTPUT_PATH` with each listing regenerated."""
    listings = generate_listings()
    page = LISTING_PATTERN.sub(
        lambda match: f"{match[1]}{listings.pop(match[2]).rstrip()}\n", OUTPUT_PATH.read_text()
    )
    if listings:
        raise ValueError(f"{OUTPUT_PATH} has no `generated` comment for {', '.join(listings)}")
    return page


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_page())
