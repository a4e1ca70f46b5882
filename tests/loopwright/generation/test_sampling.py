"""The sampler's distribution, against a sort in float64."""

import numpy as np
import pytest

from loopwright.generation.sampling import Sampler
from loopwright_runtime import UserError

DRAW_COUNT = 4000


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.9), (2, 0.3), (1, 1e-9)])
def test_frequencies_follow_the_nucleus(temperature, top_p):
    logits = 3 * np.random.default_rng(0).standard_normal(700, np.float32)
    logits[::7] = -np.inf
    probabilities = np.exp(logits.astype(np.float64) / temperature)
    probabilities /= probabilities.sum()
    order = np.argsort(-probabilities)
    probabilities[order[np.cumsum(probabilities[order]) - probabilities[order] >= top_p]] = 0
    expected = DRAW_COUNT * probabilities / probabilities.sum()
    sampler = Sampler(temperature, top_p, seed=1)
    counts = np.bincount([sampler.choose_token(logits) for _ in range(DRAW_COUNT)], minlength=700)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-29, 1e-3])
def test_low_temperature_is_greedy(temperature):
    assert Sampler(temperature).choose_token(np.float32([-3e38, 1, 2, -np.inf])) == 2


def test_invalid_values_are_rejected():
    for arguments in [(-1, 1), (np.nan, 1), (np.inf, 1), (1, 0), (1, 1.5), (1, np.nan)]:
        with pytest.raises(UserError, match="must be"):
            Sampler(*arguments)
    with pytest.raises(UserError, match="largest logit is nan"):
        Sampler().choose_token(np.float32([1, np.nan]))
