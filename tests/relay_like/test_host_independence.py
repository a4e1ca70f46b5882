"""A named target gives the same bytes on every host."""

import os
import subprocess
import sys

from numpy._core._multiarray_umath import __cpu_dispatch__

from relay_like.builder import Options
from tests.support.board import ROOT
from tir.target import Target
from tir.target.parser import detect_host_cpu

BUILD_SCRIPT = """
import hashlib, os, sys
import numpy as np, onnx.numpy_helper, onnx.parser
import relay_like, tir.target, tir.target.parser
from tir.target.cpus import get_baseline_cpu, get_cpu_parameters

if sys.argv[1] == "baseline":  # One core, with no FMA, no float16 and the narrowest vectors.
    architecture = tir.target.parser.detect_host_cpu().architecture
    cpu = get_baseline_cpu(architecture)
    features = get_cpu_parameters(architecture, cpu).features
    host = tir.target.parser.CpuSelection(architecture, cpu, features)
    tir.target.detect_host_cpu = tir.target.parser.detect_host_cpu = lambda: host
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

model = onnx.parser.parse_model('''
    <ir_version: 9, opset_import: ["" : 17]>
    model (float[1, 32, 28, 28] x, float[4096] v) => (float[1, 32, 28, 28] y, float[4096] z) {
        convolved = Conv<pads = [1, 1, 1, 1]>(x, w)
        y = Relu(convolved)
        exponential = Exp(c)
        logarithm = Log(c)
        sine = Sin(c)
        tangent = Tanh(c)
        power = Pow(c, c)
        folded = Sum(exponential, logarithm, sine, tangent, power)
        z = Mul(v, folded)
    }''')
random = np.random.default_rng(0)
for name, shape in {"w": (32, 32, 3, 3), "c": (4096,)}.items():
    value = random.random(shape, "float32") - np.float32(name == "w") / 2
    model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
module, params = relay_like.frontend.from_onnx(model)
for cpu, precision in zip(sys.argv[2::2], sys.argv[3::2]):
    library = relay_like.build(module, params, f"llvm -mcpu={cpu}", precision=precision)
    library.export_library("m.so")
    algorithm = [kernel["algorithm"] for kernel in library.description["entries"][0]["kernels"]]
    print(cpu, algorithm, hashlib.sha256(open("m.so", "rb").read()).hexdigest())
"""


def test_named_target_builds_identical_bytes_on_different_host(tmp_path):
    builds = [detect_host_cpu().cpu, "fp32", "neoverse-n1", "fp16", "znver4", "bf16"]
    outputs = []
    for seed, (host, disabled) in enumerate({"real": (), "baseline": __cpu_dispatch__}.items()):
        directory = tmp_path / host
        directory.mkdir()
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "PYTHONHASHSEED": str(seed),
            "TMPDIR": str(directory),
            "LOOPWRIGHT_CACHE": "off",
            "NPY_DISABLE_CPU_FEATURES": " ".join(disabled),
        }
        command = [sys.executable, "-c", BUILD_SCRIPT, host, *builds]
        outputs.append(subprocess.check_output(command, cwd=directory, env=environment, text=True))
    assert outputs[0] == outputs[1]
    assert "winograd" in outputs[0]  # Its weights are transformed by host code.


def test_only_native_target_uses_host_core_count(monkeypatch):
    monkeypatch.setattr("relay_like.builder.count_usable_cores", lambda: 7)
    assert Options.of("llvm").threads == Options.of("llvm -mcpu=native").threads == 7
    named = str(Target.parse("llvm"))
    assert Options.of(named).threads == 4
    assert Options.of(f"{named} -num-cores=3").threads == 3
