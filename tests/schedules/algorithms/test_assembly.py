"""The instructions in the inner loops for each instruction set. No kernel is executed."""

import re
from collections import Counter

import pytest

import schedules
import tir
from tests.support.assembly import find_inner_loops
from tests.support.schedules.harness import convert_operand_dtypes, make_conv, make_dense_view

POINTWISE = make_conv(make_dense_view(1, 28, 28, 256), 192, 1)
PADDED = make_conv(make_dense_view(1, 14, 14, 128), 128, 3, 2)
ODD = make_conv(make_dense_view(1, 28, 28, 116), 21, 1)
SPARSE = make_conv(make_dense_view(1, 14, 14, 256), 512, 1, density=0.2)


@pytest.mark.parametrize(
    ("cpu", "workload", "multiply_pattern"),
    [
        *(("znver5", w, r"vfmadd\w+ps.*zmm") for w in (POINTWISE, PADDED, ODD, SPARSE)),
        *(("x86-64-v3", w, r"vfmadd\w+ps.*ymm") for w in (POINTWISE, PADDED, ODD, SPARSE)),
        *(("neoverse-n1", w, r"fmla.*\.s\[\d\]") for w in (POINTWISE, PADDED, ODD, SPARSE)),
        ("cascadelake", convert_operand_dtypes(PADDED, "uint8", "int8"), r"vpdpbusd.*zmm"),
        ("alderlake", convert_operand_dtypes(PADDED, "uint8", "int8"), r"vpdpbusd.*ymm"),
        ("znver5", convert_operand_dtypes(POINTWISE, "bfloat16", "bfloat16"), r"vdpbf16ps.*zmm"),
        ("neoverse-n1", convert_operand_dtypes(PADDED, "int8", "int8"), r"sdot.*\.4b\[\d\]"),
        ("neoverse-n1", convert_operand_dtypes(PADDED, "uint8", "uint8"), r"udot.*\.4b\[\d\]"),
        (
            "neoverse-n1",
            convert_operand_dtypes(POINTWISE, "float16", "float16"),
            r"fmla.*\.h\[\d\]",
        ),
    ],
)
def test_register_tiles_do_not_spill(cpu, workload, multiply_pattern):
    target = tir.Target.parse(f"llvm -mcpu={cpu}")
    configuration = schedules.choose_default_configuration(
        workload, target, 1, disabled=["winograd"]
    )
    loops = find_inner_loops(
        tir.assembly(schedules.make_schedule(workload, configuration, target, 1), target)
    )
    hot_loop = max(
        loops, key=lambda loop: sum(bool(re.search(multiply_pattern, line)) for line in loop)
    )
    multiply_count = sum(bool(re.search(multiply_pattern, line)) for line in hot_loop)
    assert multiply_count >= 0.35 * len(hot_loop), Counter(line.split()[0] for line in hot_loop)
    assert not [line for line in hot_loop if re.search(r"\[sp\b|\(%rsp\)", line)]


def test_int8_multiply_uses_no_saturating_instruction():
    target = tir.Target.parse("llvm -mcpu=x86-64-v3")
    workload = convert_operand_dtypes(POINTWISE, "uint8", "int8")
    text = tir.assembly(
        schedules.make_schedule(
            workload, schedules.choose_default_configuration(workload, target, 1), target, 1
        ),
        target,
    )
    assert "vpmaddwd" in text and "vpmaddubsw" not in text


def test_partial_filter_vector_does_not_mask_winograd_tiles():
    target, workload = (
        tir.Target.parse("llvm -mcpu=znver5"),
        make_conv(make_dense_view(8, 5, 5, 96), 255),
    )
    configuration = schedules.parse_configuration(
        "winograd", {"span": 4, "rows": 6, "vectors": 4, "block": 72, "slices": 1}
    )
    loops = find_inner_loops(
        tir.assembly(schedules.make_schedule(workload, configuration, target, 1), target)
    )
    tiles = ["\n".join(loop) for loop in loops if sum("vfmadd" in line for line in loop) == 24]
    assert tiles and not re.search(r"%rsp|%k\d", "\n".join(tiles))


def test_fallback_does_not_take_registers_from_winograd_tiles():
    target = tir.Target.parse("llvm -mcpu=znver3")
    signal = make_dense_view(1, tir.Dim(1, 10**6), 64)
    workload = make_conv(signal, 64, 5, dilation=6, residual=True)
    configuration = schedules.parse_configuration(
        "winograd", {"span": 10, "rows": 3, "vectors": 4, "block": 27, "slices": 1}
    )
    text = tir.assembly(schedules.make_schedule(workload, configuration, target, 2), target)
    (tile,) = (x for x in find_inner_loops(text) if sum("vfmadd" in line for line in x) == 12)
    assert not re.search(r"%rsp|vmovaps\s+%ymm", "\n".join(tile))
