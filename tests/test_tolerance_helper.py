"""The comparison that the other tests rely on detects errors at every scale."""

import numpy as np
import pytest

from tests.support.tolerance import assert_close

VALUES = np.array([1, -0.5, 0], np.float32)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e20])
def test_tolerance_scales_with_the_expected_values(scale):
    expected = VALUES * scale
    assert_close([expected + 5e-5 * scale], [expected])
    for actual in (expected + 2e-4 * scale, np.zeros_like(expected)):
        with pytest.raises(AssertionError):
            assert_close([actual], [expected])


def test_each_output_has_its_own_scale():
    with pytest.raises(AssertionError, match="output 1"):
        assert_close([VALUES, VALUES * 2e-6], [VALUES, VALUES * 1e-6])


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
def test_special_values_must_match_and_do_not_set_the_scale(special):
    expected = np.array([special, 1], np.float32)
    assert_close([expected.copy()], [expected])
    for actual in ([special, 1.01], [1, 1], [special, special]):
        with pytest.raises(AssertionError):
            assert_close([np.array(actual, np.float32)], [expected])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        pytest.param([], [VALUES], id="output count"),
        pytest.param([VALUES[None]], [VALUES], id="shape"),
        pytest.param([VALUES.astype(np.float64)], [VALUES], id="dtype"),
        pytest.param([np.array([2**60 + 1])], [np.array([2**60])], id="integer"),
        pytest.param([np.array(1e-20)], [np.array(0.0)], id="zero"),
    ],
)
def test_mismatch_is_rejected(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)
