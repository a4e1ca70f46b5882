"""The kernel program IR: its printer, verifier, interpreter and pass list."""

import re
from dataclasses import replace

import numpy as np
import pytest

import relay_like
import tir
from relay_like import Module, builder, const, ops, passes, tuning, var
from relay_like.backend.passes import PROGRAM_PASSES
from relay_like.backend.program.kernel import Buffer, Location
from relay_like.backend.program.verify import InvalidProgramError, verify_program
from tests.support.board import ROOT
from tests.support.tolerance import assert_close

X = var("x", (4, 8))
WEIGHT = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
HIDDEN = ops.relu(ops.matmul(X, const(WEIGHT)))
MODULE = Module.of([X], [ops.concat([ops.softmax(HIDDEN, 0), X], 1)], ["y\n"])
OPTIONS = builder.Options.of("llvm -mcpu=x86-64-v3", 1)
MATMUL, SOFTMAX, COPY = range(3)
PROGRAM = builder.plan(MODULE, None, OPTIONS)

EXPECTED_TEXT = """\
program {
  input %in0: float32[32]  // x
  output %out0: float32[64]  // "y\\n"
  weights %const0: float32[64]
  arena %tmp0: float32[32]
  0: %tmp0[4x8] = matmul(%in0[4x8], %const0[8x8])  // matmul max
  1: %out0[4x8, strides=(16, 1)] = stages(%tmp0[4x8])  // softmax
  2: %out0[4x8, strides=(16, 1), offset=8] = copy(%in0[4x8])
}"""


def replace_kernel(index, **changes):
    kernels = list(PROGRAM.kernels)
    kernels[index] = replace(kernels[index], **changes)
    return replace(PROGRAM, steps=tuple(kernels))


def replace_argument(index, role, position, buffer=None, **layout_changes):
    locations = list(getattr(PROGRAM.kernels[index], role))
    original = locations[position]
    layout = replace(original.layout, **layout_changes)
    locations[position] = Location(buffer or original.buffer, layout)
    return replace_kernel(index, **{role: tuple(locations)})


def select_kernels(*indices):
    return replace(PROGRAM, steps=tuple(PROGRAM.kernels[index] for index in indices))


def test_printer_shows_buffers_layouts_and_operators():
    assert str(PROGRAM) == EXPECTED_TEXT
    assert relay_like.explain(MODULE, target=OPTIONS.target).format_program() == EXPECTED_TEXT


def test_verifier_accepts_lowered_program():
    verify_program(PROGRAM)


CONSTANT = Buffer("weights", 32, "float32", value=np.zeros(32, np.float32))
INVALID_PROGRAMS = {
    "input buffers have": replace(PROGRAM, inputs=()),
    "output buffers have": replace(PROGRAM, outputs=(Buffer("output", 63, "float32"),)),
    "a step has the unknown type str": replace(PROGRAM, steps=("jump",)),
    "kernel 1 has the unknown workload str": replace_kernel(SOFTMAX, workload="softmax"),
    "kernel 0 has (0, 1, 1) inputs, outputs and results": replace_kernel(MATMUL, inputs=()),
    "kernel 0 has (2, 1, 0) inputs, outputs and results": replace_kernel(MATMUL, results=()),
    "unknown space 'stack'": replace_argument(MATMUL, "inputs", 0, Buffer("stack", 32, "float32")),
    "undeclared input": replace_argument(MATMUL, "inputs", 0, Buffer("input", 32, "float32")),
    "undeclared output": replace_argument(COPY, "outputs", 0, Buffer("output", 64, "float32")),
    "space='weights' requires (32,": replace_argument(
        MATMUL, "inputs", 0, replace(CONSTANT, value=None)
    ),
    "space='arena' requires None": replace_argument(
        MATMUL, "outputs", 0, replace(CONSTANT, space="arena")
    ),
    "has dtype int32": replace_argument(MATMUL, "outputs", 0, Buffer("arena", 32, "int32")),
    "view is constant": replace_argument(MATMUL, "inputs", 1, Buffer("arena", 64, "float32")),
    "has shape=(2, 8)": replace_argument(MATMUL, "inputs", 0, shape=(2, 8)),
    "strides=(1, 8), but": replace_argument(MATMUL, "inputs", 1, strides=(1, 8)),
    "strides=(8, 1), but": replace_argument(COPY, "outputs", 0, strides=(8, 1)),
    "spans elements 1 to 32": replace_argument(MATMUL, "inputs", 0, offset=1),
    "spans elements -1 to 30": replace_argument(MATMUL, "inputs", 0, offset=-1),
    "kernel 0 reads 32 elements that no earlier": select_kernels(SOFTMAX, MATMUL, COPY),
    "kernel 2 reads 16 elements that no earlier": replace_argument(
        COPY, "inputs", 0, PROGRAM.outputs[0]
    ),
    "read-only space 'input'": replace_argument(MATMUL, "outputs", 0, PROGRAM.inputs[0]),
    "read-only space 'weights'": replace_argument(MATMUL, "outputs", 0, CONSTANT),
    "kernel 2 overwrites 4 elements": replace_argument(COPY, "outputs", 0, offset=7),
    "32 of the 64 elements of output 0 are never written": select_kernels(MATMUL, SOFTMAX),
}


@pytest.mark.parametrize("message", INVALID_PROGRAMS)
def test_verifier_rejects_invalid_program(message):
    with pytest.raises(InvalidProgramError, match=re.escape(message)):
        verify_program(INVALID_PROGRAMS[message])


@pytest.mark.parametrize(
    ("disabled", "expected_steps"),
    [
        ([], ["lower", "chain", "drop_transposes", "write_in_place"]),
        (["chain"], ["lower", "drop_transposes", "write_in_place"]),
        (["fuse"], ["lower", "drop_transposes", "write_in_place"]),
        (["drop_transposes", "write_in_place"], ["lower", "chain"]),
    ],
)
def test_driver_skips_disabled_passes(disabled, expected_steps):
    options = replace(OPTIONS, disabled=frozenset(disabled))
    assert [name for name, _ in builder.trace_planning(MODULE, None, options)] == expected_steps


def test_every_program_pass_is_optional_and_documented():
    manual = (ROOT / "docs" / "program.md").read_text()
    for name, _, requires in PROGRAM_PASSES:
        assert {name, *requires} <= set(passes.OPTIONAL_PASSES)
        assert f"`{name}`" in manual


def test_manual_example_prints_documented_text(capsys):
    manual = (ROOT / "docs" / "program.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert f"```text\n{capsys.readouterr().out}```" in manual


def test_extracted_tasks_trace_each_kernel_on_first_sample():
    x = np.linspace(-2, 2, 32, dtype=np.float32).reshape(4, 8)
    extracted = tuning.extract_tasks(MODULE, None, OPTIONS, iter([{"x": x}]))
    assert [task.use_count for task in extracted.tasks.values()] == [1, 1, 1]
    assert extracted.weight_bytes == WEIGHT.nbytes
    matmul, softmax, _ = extracted.trace_kernels(extracted.sample_feeds)
    hidden = np.maximum(x.astype(np.float64) @ WEIGHT, 0)
    expected = [hidden, np.exp(hidden) / np.exp(hidden).sum(0)]
    assert_close([*matmul.results, *softmax.results], [a.astype(np.float32) for a in expected])


def test_user_operator_named_copy_is_not_a_copy_kernel():
    def define_copy(x):
        return tir.compute("out", x.shape, lambda i, j: x[i, j] + 1)

    explanation = relay_like.explain(Module.of([X], ops.custom("copy", define_copy, X)))
    assert [kernel["fusion"] for kernel in explanation.kernels] == [None]
