#!/usr/bin/env bash
# check_install.sh DIR VERSION PIP_ARGUMENT...: install loopwright into DIR/venv on that Python
# version, and run demo, tune, compile and run outside the source tree.
# It leaves model.so, in.npz and expected.npy in DIR.
set -euo pipefail
directory=$(realpath -m "${1:?usage: check_install.sh DIR VERSION PIP_ARGUMENT...}")
"$(dirname "$0")/create_venv.sh" "$directory/venv" "$2"
"$directory/venv/bin/pip" install --quiet "${@:3}"
cd "$directory"
export PATH="$directory/venv/bin:$PATH" LOOPWRIGHT_CACHE="$directory/cache"

python - <<'END'
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
main (float[1, 16, 28, 28] x) => (float[1, 32, 26, 26] y) { conv = Conv(x, w) y = Relu(conv) }""")
random = np.random.default_rng(0)
weights = random.standard_normal((32, 16, 3, 3), np.float32) / 12
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
feeds = {"x": random.standard_normal((1, 16, 28, 28), np.float32)}
onnx.save(model, "model.onnx")
np.savez("in.npz", **feeds)
np.save("expected.npy", ReferenceEvaluator(model).run(None, feeds)[0])
END

loopwright demo
loopwright tune model.onnx --log model.jsonl --seconds 20
loopwright compile model.onnx --log model.jsonl --strict -o model.so
loopwright run model.so --inputs in.npz --outputs out.npy
python -c 'import numpy as np
np.testing.assert_allclose(np.load("out.npy"), np.load("expected.npy"), atol=1e-4)'
