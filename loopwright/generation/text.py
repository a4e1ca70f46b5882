"""Convert a prompt to token IDs, and generated token IDs to text."""

from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer

from loopwright.generation.chat_template import render_chat_prompt
from loopwright.generation.metadata import GenerationMetadata
from loopwright_runtime import UserError


class TextCodec:
    """The tokenizer of `metadata`, with its chat template unless `is_raw` or it has none."""

    def __init__(self, metadata: GenerationMetadata, is_raw: bool = False) -> None:
        self._tokenizer = Tokenizer.from_str(metadata.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template = None if is_raw else metadata.chat_template
        self._special_tokens = metadata.special_tokens

    def encode_prompt(self, prompt: str) -> list[int]:
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise UserError("the prompt is not valid UTF-8: check its encoding, and the locale")
        if self._template is not None:
            prompt = render_chat_prompt(self._template, prompt, self._special_tokens)
        # A chat template writes the special tokens itself.
        token_ids: list[int] = self._tokenizer.encode(
            prompt, add_special_tokens=self._template is None
        ).ids
        if not token_ids:
            raise UserError("the prompt has no tokens: pass some text")
        return token_ids

    def decode_stream(self, prompt_ids: Sequence[int], token_ids: Iterable[int]) -> Iterator[str]:
        """Yield the text of `token_ids` in parts, as soon as each part is whole characters.

        A token's text can depend on its predecessor, so each part is decoded with the one before.
        """
        context = list(prompt_ids) if self._template is None else []
        pending: list[int] = []
        text = ""
        for token_id in token_ids:
            pending.append(token_id)
            prefix_length = len(self._tokenizer.decode(context))
            text = self._tokenizer.decode(context + pending)[prefix_length:]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                context, pending, text = pending, [], ""
        if text:
            yield text
