"""Tests of C programs that use the generated header to run a library without Python."""

import re

import numpy as np
import pytest

from tests.support.board import ROOT
from tests.support.c_programs import build_program, run_program
from tests.support.loopwright_runtime import kernels
from tests.support.loopwright_runtime.kernels import SIZE

X = np.arange(SIZE, dtype=np.float32)
ONE_HOT_WEIGHTS = np.where(X == 123, 5000, 0).astype(np.float32)
(MANUAL_PROGRAM,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/arm.md").read_text(), re.DOTALL)


def test_manual_c_example_runs_on_host(tmp_path):
    result = run_program(
        build_program(MANUAL_PROGRAM, kernels.make_add_library(ONE_HOT_WEIGHTS), tmp_path),
        X.tobytes(),
    )
    assert (result.returncode, result.stdout) == (0, b"class 123, score 5123\n")


def test_manual_c_example_runs_on_board(board, tmp_path):
    program = build_program(
        MANUAL_PROGRAM, kernels.make_add_library(ONE_HOT_WEIGHTS, board.target), tmp_path
    )
    result = board.execute(program, input=X.tobytes())
    assert (result.returncode, result.stdout) == (0, b"class 123, score 5123\n")


@pytest.mark.parametrize("board", ["cortex-a53"], indirect=True)
def test_lw_create_reports_missing_cpu_features(board, tmp_path):
    program = build_program(
        MANUAL_PROGRAM,
        kernels.make_add_library(ONE_HOT_WEIGHTS, "llvm -mcpu=neoverse-v1"),
        tmp_path,
    )
    result = board.execute(program, input=X.tobytes())
    assert result.returncode == 1
    assert b"this CPU lacks fullfp16, dotprod, i8mm, bf16" in result.stderr


def test_signature_check_accepts_new_weights_and_rejects_new_inputs(tmp_path):
    program = build_program(MANUAL_PROGRAM, kernels.make_add_library(ONE_HOT_WEIGHTS), tmp_path)
    kernels.make_add_library(X).export_library(tmp_path / "m.so")
    assert run_program(program, X.tobytes()).stdout == b"class 999, score 1998\n"
    kernels.make_add_library(X, name="other").export_library(tmp_path / "m.so")
    assert b"do not match the header" in run_program(program, X.tobytes()).stderr


def test_header_escapes_tensor_and_file_names(tmp_path):
    name = 'é */ "%s" \\\n#error ??/ \U0001f600'
    source = """
        #include <stdio.h>
        #include "3 résnets-v1.5.h"
        int main(void) { return fputs(MODEL_3_R_SNETS_V1_5_INPUT_0_NAME, stdout) < 0; }"""
    library = kernels.make_add_library(X, name=name)
    assert (
        run_program(build_program(source, library, tmp_path, "3 résnets-v1.5.so")).stdout
        == name.encode()
    )
    np.testing.assert_array_equal(library.load().run({name: X})[0], X + X)


def test_invalid_c_arguments_return_error_status(tmp_path):
    source = """
        #include <stdio.h>
        #include "m.h"
        int main(void) {
            lw_context *context;
            lw_options negative = {-1, 0, NULL};
            const void *inputs[] = {NULL};
            printf("%d", lw_create(&context, M_SIGNATURE, &negative, NULL));
            printf("%d", lw_run(context, NULL, NULL, NULL));
            printf("%d", lw_create(&context, M_SIGNATURE, NULL, NULL));
            printf("%d", lw_run(context, inputs, NULL, NULL));
            printf("%d", lw_run_entry(context, M_ENTRY_MAIN + 1, NULL, NULL, NULL, NULL, NULL));
            printf("%.11s", lw_description());
            lw_destroy(context);
            lw_destroy(NULL);
            return 0;
        }"""
    assert (
        run_program(build_program(source, kernels.make_add_library(X), tmp_path)).stdout
        == b'22022{"format":1'
    )


DYNAMIC_PROGRAM = r"""
#include <stdio.h>
#include "m.h"
#if defined(M_INPUT_0_SHAPE) || defined(M_OUTPUT_0_BYTES)
#error a dynamic tensor has no single shape
#endif
static float x[M_INPUT_0_MAX_ELEMENTS], sum[M_OUTPUT_0_MAX_BYTES / sizeof(float)];
int main(void) {
    int64_t shape[] = M_INPUT_0_MAX_SHAPE, smallest[] = M_INPUT_0_MIN_SHAPE, result[2];
    const int64_t *shapes[] = {shape, shape}, *empty[] = {smallest, smallest};
    const int64_t *different[] = {shape, smallest}, *missing[] = {shape, NULL};
    int64_t *results[] = {result};
    const void *inputs[] = {x, x}, *null_inputs[] = {NULL, NULL};
    void *outputs[] = {sum}, *null_outputs[] = {NULL};
    double seconds[] = {-1, -1};
    lw_context *context;
    lw_error error;
    if (lw_output_shapes(M_ENTRY_MAIN, shapes, results, &error)) return 1;
    printf("%d %d\n", (int)result[0], (int)result[1]);
    if (lw_create(&context, M_SIGNATURE, NULL, &error)) return 2;
    if (lw_run_shaped(context, null_inputs, empty, null_outputs, results, &error)) return 3;
    printf("%d %d\n", (int)result[0], (int)result[1]);
    x[9] = 21, x[10] = 1, shape[0] = 2, shape[1] = 5;
#define EXPECT_ERROR(call) if ((call) != LW_BAD_ARGUMENT || sum[9]) return 4; puts(error.message)
    EXPECT_ERROR(lw_run(context, inputs, outputs, &error));
    EXPECT_ERROR(lw_run_shaped(context, inputs, different, outputs, NULL, &error));
    EXPECT_ERROR(lw_run_shaped(context, inputs, missing, outputs, NULL, &error));
    EXPECT_ERROR(lw_run_shaped(context, inputs, shapes, null_outputs, NULL, &error));
    smallest[1] = INT64_MIN;
    EXPECT_ERROR(lw_run_shaped(context, inputs, empty, outputs, NULL, &error));
    if (lw_run_entry_shaped(context, 0, inputs, shapes, outputs, NULL, NULL, seconds, NULL))
        return 5;
    printf("%g %g %g %d\n", sum[9], sum[10], seconds[0], seconds[1] >= 0);
    lw_destroy(context);
    return 0;
}"""
DYNAMIC_OUTPUT = [
    "8 401",
    "0 5",
    "input 'x' has a dynamic shape, with batch in 0..8: pass the inputs' shapes to "
    "lw_run_shaped or lw_run_entry_shaped",
    "axis 0 of input 'y' has size 0, expected batch = 2, with batch in 0..8 set by axis 0 of "
    "input 'x'",
    "the shape of input 'y' is NULL: pass an array of 2 sizes",
    "output 0 is NULL: pass all 1 buffers",
    f"axis 1 of input 'x' has size {-(2**63)}, expected 4 * n + 1 with n in 1..100: pass a size "
    "in that range, or recompile the model",
    "42 0 0 1",
]


def test_dynamic_shapes_from_c(tmp_path):
    result = run_program(build_program(DYNAMIC_PROGRAM, kernels.make_dynamic_library(), tmp_path))
    assert (result.returncode, result.stdout.decode().splitlines()) == (0, DYNAMIC_OUTPUT)


def test_dynamic_shapes_from_c_on_board(board, tmp_path):
    library = kernels.make_dynamic_library(board.target)
    result = board.execute(build_program(DYNAMIC_PROGRAM, library, tmp_path))
    assert (result.returncode, result.stdout.decode().splitlines()) == (0, DYNAMIC_OUTPUT)


def test_shaped_calls_accept_a_static_model(tmp_path):
    source = """
        #include <stdio.h>
        #include "m.h"
        static float x[M_INPUT_0_ELEMENTS], y[M_OUTPUT_0_MAX_ELEMENTS];
        int main(void) {
            int64_t shape[] = M_INPUT_0_SHAPE, result[1], *results[] = {result};
            const int64_t *shapes[] = {shape};
            const void *inputs[] = {x};
            void *outputs[] = {y};
            lw_context *context;
            if (lw_create(&context, M_SIGNATURE, NULL, NULL)) return 1;
            if (lw_run_shaped(context, inputs, shapes, outputs, results, NULL)) return 2;
            shape[0]--;
            printf("%d %g %d", (int)result[0], y[7], lw_output_shapes(0, shapes, results, NULL));
            return 0;
        }"""
    program = build_program(source, kernels.make_add_library(X), tmp_path)
    assert run_program(program).stdout == b"1000 7 2"


def test_program_with_a_released_header_runs_a_new_static_library(tmp_path):
    source = f"""
        #include <stdio.h>
        #include "{ROOT}/tests/released/0.1.0/model.h"
        static float x[{SIZE}], y[{SIZE}];
        int main(void) {{
            const void *inputs[] = {{x}};
            void *outputs[] = {{y}};
            lw_options options = {{2, 0, NULL}};
            lw_context *context;
            lw_error error;
            if (lw_create(&context, 0, &options, &error)) return 1;
            if (lw_run(context, inputs, outputs, &error)) return 2;
            return printf("%d %g", lw_threads(context), y[7]) < 0;
        }}"""
    program = build_program(source, kernels.make_add_library(X), tmp_path)
    assert run_program(program).stdout == b"2 7"
