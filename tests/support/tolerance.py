"""Compare a model's outputs with reference outputs."""

import numpy as np

MASK_THRESHOLD = 1e30  # Larger magnitudes stand for infinity, and do not set an output's scale.


def assert_close(actual, expected, tolerance=1e-4, label=""):
    """Assert that the lists of arrays `actual` and `expected` agree in shape, dtype and value.

    A float may differ by `tolerance` times the largest magnitude in its expected array, however
    small that is. Integers, booleans, NaN and infinities must be equal.
    """
    assert len(actual) == len(expected), f"{label} {len(actual)} outputs, not {len(expected)}"
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        message = f"{label} output {index}".strip()
        types = [f"{array.dtype}{list(array.shape)}" for array in (result, reference)]
        assert types[0] == types[1], f"{message} is {types[0]}, expected {types[1]}"
        if "float" not in reference.dtype.name:
            np.testing.assert_array_equal(result, reference, err_msg=message)
            continue
        result, reference = result.astype(np.float64), reference.astype(np.float64)
        is_data = np.abs(reference) < MASK_THRESHOLD
        scale = np.abs(reference[is_data]).max(initial=0)
        np.testing.assert_allclose(
            result[is_data], reference[is_data], rtol=0, atol=tolerance * scale, err_msg=message
        )
        np.testing.assert_allclose(
            result[~is_data], reference[~is_data], rtol=tolerance, err_msg=message
        )
