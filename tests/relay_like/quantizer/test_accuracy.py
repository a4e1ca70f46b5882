"""The inputs on which the quantization report measures layer errors."""

import numpy as np

from relay_like.quantizer.accuracy import combine_sample_slices


def test_sample_slices_are_combined_along_first_axis_with_sufficient_extent():
    def read_tensors(feeds):
        return {shape: np.full(shape, feeds["x"]) for shape in [(1, 7, 2), (1, 3), (2,), ()]}

    combined = combine_sample_slices(read_tensors, [{"x": 0}, {"x": 1}, {"x": 2}])
    assert combined[1, 7, 2][0, :, 1].tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert combined[1, 3].tolist() == [[0, 1, 2]]
    assert combined[2,].tolist() == [0, 0]
