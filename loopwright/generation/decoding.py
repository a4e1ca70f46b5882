"""The loop that feeds a language model its own tokens."""

import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from loopwright.generation.sampling import Sampler
from loopwright_runtime import Model, UserError


@dataclass
class Generation:
    """The continuation of `prompt_ids` by a `model` of `from_transformers`, in its initial state.

    `prefill_seconds` is the time to the first token, and `decode_seconds` the time for the
    `decode_count` tokens after it, including an end token and the consumer's time.
    """

    model: Model
    prompt_ids: Sequence[int]
    token_ids: list[int] = field(default_factory=list)
    stop_reason: Literal["end_token", "max_tokens", "max_length"] | None = None
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decode_count: int = 0

    def __post_init__(self) -> None:
        if len(self.prompt_ids) > self.max_length:
            raise UserError(
                f"the prompt has {len(self.prompt_ids)} tokens, but the library's max_length is "
                f"{self.max_length}: shorten the prompt, or compile with a larger --max-length"
            )

    @property
    def max_length(self) -> int:
        return self.model.inputs[0].max_shape[-1]

    def generate_tokens(
        self, sampler: Sampler, end_token_ids: Container[int], max_tokens: int | None = None
    ) -> Iterator[int]:
        """Yield each new token, except an end token."""
        input_name, inputs = self.model.inputs[0].name, self.prompt_ids
        start = time.perf_counter()
        while len(self.token_ids) != max_tokens:
            if len(self.prompt_ids) + len(self.token_ids) == self.max_length:
                self.stop_reason = "max_length"
                return
            logits = self.model.run({input_name: np.array([inputs], np.int64)})[0]
            token_id = sampler.choose_token(logits[0])
            elapsed = time.perf_counter() - start
            if self.token_ids:
                self.decode_seconds = elapsed - self.prefill_seconds
                self.decode_count += 1
            else:
                self.prefill_seconds = elapsed
            if token_id in end_token_ids:
                self.stop_reason = "end_token"
                return
            self.token_ids.append(token_id)
            inputs = [token_id]
            yield token_id
        self.stop_reason = "max_tokens"
