"""Prefetches at explicit indices."""

import pytest

import tir

A, B = tir.placeholder("A", (8, 32)), tir.placeholder("B", (12, 32))
C = tir.compute("C", A.shape, lambda i, j: A[i, j] + 1)
SCHEDULE = tir.schedule([A, B], [C])
ROW, _ = SCHEDULE.loops(C)
i, j = C.axes


def test_prefetch_at_indices_hints_each_cache_line_once():
    s = SCHEDULE.split(ROW, 2).prefetch(B, ROW.outer, indices=(i + 4, j))
    hints = [line.strip() for line in str(tir.lower(s)).splitlines() if "prefetch" in line]
    assert hints == [f"prefetch B[C.i.outer * 64 + {n}] to L2" for n in (128, 144, 160, 176)]


def test_prefetch_rejects_foreign_and_irregular_indices():
    with pytest.raises(tir.ScheduleError, match="only the axes of C"):
        SCHEDULE.prefetch(B, ROW, indices=(tir.axis("k", 4), j))
    with pytest.raises(tir.ScheduleError, match="constant stride"):
        tir.lower(SCHEDULE.prefetch(B, ROW, indices=(i, j // 3)))
