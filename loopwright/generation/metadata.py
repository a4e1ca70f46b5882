"""What a library stores for text generation: its checkpoint's tokenizer and end tokens."""

import json
import logging
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Self

from loopwright_runtime import UserError, read_attachment, read_description

if TYPE_CHECKING:
    from tir.linker.library import Library

_ATTACHMENT_NAME = "tokenizer.json.zlib"


@dataclass(frozen=True)
class GenerationMetadata:
    """`tokenizer` is the JSON of a `tokenizers.Tokenizer`. `special_tokens` maps roles to text."""

    tokenizer: str
    chat_template: str | None
    special_tokens: dict[str, str]
    end_token_ids: list[int]

    @classmethod
    def from_checkpoint(cls, name: str) -> Self | None:
        """Read the checkpoint `name`, a hub name or directory. Warn if it has no tokenizer."""
        import transformers

        from relay_like.frontend.pytorch.export import summarize_error

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise ValueError("it has no vocabulary")
            serialized = tokenizer.backend_tokenizer.to_str()
            template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        except Exception as error:
            logging.getLogger("loopwright").warning(
                "warning: cannot read the tokenizer of %r (%s), so the library takes token IDs, "
                "and `generate` cannot use it",
                name,
                summarize_error(error),
            )
            return None
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        settings = transformers.GenerationConfig.from_model_config(config)
        with suppress(OSError):  # generation_config.json is optional.
            settings = transformers.GenerationConfig.from_pretrained(name)
        configured = settings.eos_token_id
        end_ids = [
            tokenizer.eos_token_id,
            *(configured if isinstance(configured, list) else [configured]),
        ]
        special_tokens = {
            k: x for k, x in tokenizer.special_tokens_map.items() if isinstance(x, str)
        }
        return cls(serialized, template, special_tokens, sorted(set(end_ids) - {None}))

    @classmethod
    def from_library(cls, path: str) -> Self:
        if _ATTACHMENT_NAME not in read_description(path).get("attachments", ()):
            raise UserError(
                f"{path!r} has no tokenizer: create the library from a language model with "
                "`loopwright compile HUB_NAME_OR_DIRECTORY -o m.so`"
            )
        try:
            return cls(**json.loads(zlib.decompress(read_attachment(path, _ATTACHMENT_NAME))))
        except zlib.error:
            raise UserError(
                f"the tokenizer in {path!r} is damaged: copy or compile the library again"
            ) from None

    def attach_to_library(self, library: Library) -> Library:
        """Return `library` with this metadata. C programs find the end tokens in its `info`."""
        content = zlib.compress(json.dumps(asdict(self)).encode())
        return replace(
            library,
            info={**library.info, "end_token_ids": self.end_token_ids},
            attachments={**library.attachments, _ATTACHMENT_NAME: content},
        )
