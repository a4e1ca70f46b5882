"""Updates whose conditions and store offsets are read from tensors."""

import numpy as np
import pytest

import tir


def define_sieve(count):
    """Return a stage in which each element that is still set clears its multiples."""
    i, j = tir.axis("i", count), tir.axis("j", count)
    flags = tir.compute("flags", (count,), lambda k: tir.cast(k >= 2, "int32"))
    is_multiple = (j > i) & tir.equal(tir.apply("rem", *(tir.cast(x, "int32") for x in (j, i))), 0)
    return flags.update([i, j], [j], tir.where(is_multiple, 0, flags[j]), flags[i] > 0)


def test_condition_is_tested_outside_the_inner_loop():
    stage = define_sieve(30)
    s = tir.schedule([], [stage])
    lines = [line.strip() for line in str(tir.lower(s)).splitlines()]
    inner_loop = next(k for k, line in enumerate(lines) if line.startswith("for flags.update1.j"))
    assert lines[inner_loop - 1].startswith("if ")
    for (flags,) in (tir.build(s, "llvm")(), tir.evaluate([stage], {})):
        assert np.flatnonzero(flags).tolist() == [2, 3, 5, 7, 11, 13, 17, 19, 23, 29]


def test_store_at_a_loaded_offset_is_vectorized_unless_the_update_changes_it():
    starts = tir.placeholder("starts", (5,), "int32")
    row, lane = tir.axis("row", 5), tir.axis("lane", 4)
    zeros = tir.compute("out", (12,), lambda k: tir.const(0, "int32"))

    def vectorize_lanes(start):
        value = tir.cast(row * 4 + lane, "int32")
        stage = zeros.update([row, lane], [tir.clamped_index(start, 9) + lane], value)
        s = tir.schedule([starts], [stage])
        return stage, s.vectorize(s.loops(stage, 1)[-1])

    offsets, expected = np.array([0, 3, 3, 8, 1], "int32"), np.zeros(12, "int32")
    for index, offset in enumerate(offsets):
        expected[offset : offset + 4] = 4 * index + np.arange(4)
    stage, s = vectorize_lanes(starts[row])
    for (actual,) in (tir.build(s, "llvm")(offsets), tir.evaluate([stage], {starts: offsets})):
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(tir.ScheduleError, match="must come before"):
        vectorize_lanes(zeros[row])
