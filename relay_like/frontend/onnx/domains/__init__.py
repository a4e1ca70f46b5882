"""Converters for operators outside the standard ONNX schemas, by domain and family.

A converter's signature is its operator's schema. Positional parameters are the inputs, and those
with a default may be omitted. Keyword-only parameters are the attributes, with their defaults, and
`outputs` receives the node's output count. A list result has a value per output. float16 inputs
arrive as float32.
"""

from collections.abc import Mapping

from relay_like.frontend.onnx.converter import Converter
from relay_like.frontend.onnx.domains import (
    block_quantized,
    fused_attention,
    fused_layers,
    fused_norms,
    grouped_attention,
    machine_learning,
    qlinear,
    quantized_lstm,
    rotary,
)

MICROSOFT = "com.microsoft"

FAMILIES: Mapping[tuple[str, str], Mapping[str, Converter]] = {
    ("", "ONNX Runtime's normalizations"): fused_norms.DEFAULT_DOMAIN_CONVERTERS,
    ("ai.onnx.ml", "Linear models and preprocessing"): machine_learning.CONVERTERS,
    (MICROSOFT, "Attention"): fused_attention.CONVERTERS
    | grouped_attention.CONVERTERS
    | rotary.CONVERTERS,
    (MICROSOFT, "Block-quantized weights"): block_quantized.CONVERTERS,
    (MICROSOFT, "Fused layers and activations"): fused_layers.CONVERTERS,
    (MICROSOFT, "Normalization"): fused_norms.CONVERTERS,
    (MICROSOFT, "Quantization"): qlinear.CONVERTERS | quantized_lstm.CONVERTERS,
}
CONVERTERS = {
    (domain, name): convert
    for (domain, _), family in FAMILIES.items()
    for name, convert in family.items()
}
