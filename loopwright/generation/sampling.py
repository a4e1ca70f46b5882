"""Choose the next token from a model's logits, in a few passes and without sorting them."""

import math

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array

_BLOCK_SIZE = 256
_MIN_EXPONENT = -80.0  # Smaller weights would be subnormal, which is slow.
_MIN_TEMPERATURE = 1e-30  # Its reciprocal is finite in float32.


class Sampler:
    """Draws from softmax(logits / `temperature`), or takes the largest logit if that is 0.

    It draws only among the most probable tokens whose total probability reaches `top_p`.
    """

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        if not 0 <= temperature < math.inf:
            raise UserError(f"the temperature must be finite and at least 0, not {temperature}")
        if not 0 < top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {top_p}")
        self._temperature, self._top_p = temperature, top_p
        self._generator = np.random.default_rng(seed)

    def choose_token(self, logits: Array) -> int:
        """Return an index into the vector `logits`."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise UserError(
                f"the model's largest logit is {logits[best]}: check the checkpoint, or compile it "
                "without --weights and --precision"
            )
        if self._temperature < _MIN_TEMPERATURE:
            return best
        weights = np.subtract(logits, logits[best], dtype=np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            weights *= np.float32(1 / self._temperature)
        np.exp(np.fmax(weights, _MIN_EXPONENT, out=weights), out=weights)
        token = self._draw_index(weights)
        if self._top_p == 1:
            return token
        # Rejection sampling: a token is in the nucleus if the more probable ones do not fill it.
        # If they do, the nucleus is among them, so each rejection shrinks the candidates.
        nucleus_weight = self._top_p * float(weights.sum())
        candidates = np.flatnonzero(weights > weights[token])
        while float((candidate_weights := weights[candidates]).sum()) >= nucleus_weight:
            token = int(candidates[self._draw_index(candidate_weights)])
            candidates = candidates[candidate_weights > weights[token]]
        return token

    def _draw_index(self, weights: Array) -> int:
        """Draw a block and then an element of it, since a full cumulative sum is serial."""
        block_weights = np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK_SIZE))
        start = _BLOCK_SIZE * self._invert_distribution(block_weights)
        return start + self._invert_distribution(weights[start : start + _BLOCK_SIZE])

    def _invert_distribution(self, weights: Array) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted((1 - self._generator.random()) * cumulative[-1]))
