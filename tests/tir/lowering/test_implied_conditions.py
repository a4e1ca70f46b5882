"""A full tile of a symbolic loop keeps only the bounds checks that can fail."""

import numpy as np

import tir
from tests.support.tir.harness import run_schedule
from tir.loop_ir.stmt import If, Store, iterate_statements
from tir.lowering import run_passes


def test_full_tile_checks_only_its_last_read():
    length = tir.Dim(1, 40)
    x = tir.placeholder("x", (length,))
    y = tir.compute("y", ((length + 1) // 2,), lambda i: x.padded(-1)[2 * i + 1])
    s = tir.schedule([x], [y])
    (i,) = s.loops(y)
    s = s.split(i, 4, "peel").unroll(i.inner)

    statements = iterate_statements(run_passes(tir.lower(s).run, fuse=True).body)
    full_tile = next(stmt for stmt in statements if isinstance(stmt, If)).body
    is_checked = [not stmt.value.args[1].is_const for stmt in full_tile if isinstance(stmt, Store)]
    assert is_checked == [False, False, False, True]

    compiled = tir.compile(s, "llvm")
    for size in range(1, 41):
        array = np.arange(size, dtype=np.float32)
        (actual,) = run_schedule(s, {x: array}, compiled=compiled)
        np.testing.assert_array_equal(actual, np.append(array, -1)[1::2])
