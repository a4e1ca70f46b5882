"""DequantizePacked against the onnx package's reference decoder."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from loopwright_runtime import UserError
from relay_like.frontend.onnx.gguf_blocks import _FORMATS
from tests.support.relay_like.onnx_models import evaluate_model, make_single_node_model


def make_model(payload, **attributes):
    return make_single_node_model("DequantizePacked", payload, opset=29, **attributes)


@pytest.mark.parametrize("name", _FORMATS)
def test_random_bytes_decode_exactly(name):
    element_count, byte_count, _ = _FORMATS[name]
    payload = np.random.default_rng(0).integers(0, 256, 12 * byte_count, "uint8")
    model, feeds = make_model(payload, format=name, shape=[3, 4 * element_count])
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(evaluate_model(model, feeds), expected, strict=True)


def test_invalid_payload_is_rejected():
    with pytest.raises(UserError, match="must have 18 bytes for each"):
        evaluate_model(*make_model(np.zeros(17, "uint8"), format="gguf:q4_0", shape=[32]))
    with pytest.raises(UserError, match="format='gguf:iq1_s' is not supported"):
        evaluate_model(*make_model(np.zeros(50, "uint8"), format="gguf:iq1_s", shape=[256]))
