"""`trim` and `widen`, which change the range of a loop and never a result."""

import numpy as np
import pytest

import tir

LENGTH = tir.Dim(1, 40, name="length")
X = tir.placeholder("X", (LENGTH,))
SQUARES = tir.compute("squares", X.shape, lambda t: X[t] * X[t])
_t = tir.axis("t", LENGTH)
WINDOWS = tir.compute(
    "windows",
    X.shape,
    lambda i: tir.sum(
        tir.where((_t >= i - 9) & (_t < i - 2) & (SQUARES[_t] < 4), SQUARES[_t], 0), _t
    ),
)
OUT = tir.compute("out", X.shape, lambda i: WINDOWS[i] + 1)
PLAIN = tir.schedule([X], [OUT])
(ROW,), (_, TERM) = PLAIN.loops(OUT), PLAIN.loops(WINDOWS)


def check_windows(schedule):
    kernel = tir.build(schedule)
    for length in (1, 3, 4, 17, 40):
        x = np.random.default_rng(length).standard_normal(length, np.float32)
        terms = np.where(x * x < 4, x * x, 0)
        expected = [1 + terms[max(i - 9, 0) : max(i - 2, 0)].sum() for i in range(length)]
        np.testing.assert_allclose(kernel(x)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("has_panels", [False, True])
def test_trim_limits_the_reduction_and_its_producer(has_panels):
    s = PLAIN.trim(TERM).compute_at(WINDOWS, ROW).compute_at(SQUARES, ROW)
    if has_panels:
        s = s.split(TERM, 4).cache_write(TERM.outer)
    check_windows(s)
    assert "range(length)" not in str(tir.lower(s)).partition("out.i")[2].partition("\n")[2]


def test_trim_rejects_a_range_that_varies_in_the_region():
    with pytest.raises(tir.ScheduleError, match="depends on i"):
        tir.lower(PLAIN.trim(TERM))
    with pytest.raises(tir.ScheduleError, match="unsplit reduction axis"):
        PLAIN.trim(ROW)


def test_trim_requires_the_identity():
    total = tir.compute("total", (), lambda: tir.sum(tir.where(_t < 3, X[_t], 1), _t))
    s = tir.schedule([X], [total])
    with pytest.raises(tir.ScheduleError, match=r"must be where\(condition, value, 0"):
        s.trim(*s.loops(total))


def test_widen_computes_the_whole_axis():
    s = PLAIN.trim(TERM).compute_at(WINDOWS, ROW).compute_at(SQUARES, ROW)
    widened = s.widen(*s.loops(SQUARES))
    check_windows(widened)
    assert str(tir.lower(widened)) != str(tir.lower(s))
    with pytest.raises(tir.ScheduleError, match="unsplit axis"):
        PLAIN.widen(TERM)
