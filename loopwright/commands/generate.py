"""`loopwright generate`."""

import importlib.util
from typing import Annotated, Any

from typer import Argument, Option

from loopwright import terminal
from loopwright.generation.decoding import Generation
from loopwright.generation.metadata import GenerationMetadata
from loopwright.generation.sampling import Sampler
from loopwright.options import Json, Threads, make_text_option
from loopwright.options.remote import RemoteOptions, connect_remote
from loopwright.terminal import format_count
from loopwright_runtime import UserError, load

LibraryArgument = Annotated[
    str, Argument(metavar="LIBRARY", help="A library that `compile` made from a language model.")
]
Prompt = Annotated[str, make_text_option("TEXT", "The message to answer, or the text to continue.")]
MaxTokens = Annotated[
    int | None, Option(min=0, metavar="N", help="Stop after this many tokens [at an end token].")
]
Temperature = Annotated[
    float | None, Option(metavar="T", help="Sample at this temperature [0, or 1 with --top-p].")
]
TopP = Annotated[
    float | None, Option(metavar="P", help="Sample from the best tokens with this probability [1].")
]
SamplingSeed = Annotated[
    int | None, Option(min=0, metavar="N", help="The seed for sampling [a new one each time].")
]
Raw = Annotated[bool, Option("--raw", help="Continue the prompt without the chat template.")]


def generate(
    library: LibraryArgument,
    prompt: Prompt,
    remote_options: RemoteOptions,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: SamplingSeed = None,
    raw: Raw = False,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Stream text from a compiled language model."""
    if temperature is None:
        temperature = 0 if top_p is None else 1
    sampler = Sampler(temperature, 1 if top_p is None else top_p, seed)
    metadata = GenerationMetadata.from_library(library)
    if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
        raise UserError(
            "generate needs tokenizers and jinja2: in a clone, pip install '.[generate]'"
        )
    from loopwright.generation.text import TextCodec

    codec = TextCodec(metadata, raw)
    prompt_ids = codec.encode_prompt(prompt)
    with (
        connect_remote(remote_options) as remote,
        (remote.load if remote else load)(library, threads) as model,
    ):
        generation = Generation(model, prompt_ids)
        token_ids = generation.generate_tokens(sampler, metadata.end_token_ids, max_tokens)
        parts = codec.decode_stream(prompt_ids, token_ids)
        if json:
            terminal.print_json({"text": "".join(parts)} | _make_report(generation))
            return
        terminal.print_stream(parts)
    if generation.stop_reason == "max_length":
        terminal.print_notice(
            f"stopped at the library's max_length of {generation.max_length} tokens: for more, "
            "compile with a larger --max-length"
        )
    report = _make_report(generation)
    prefill_rate, decode_rate = (
        f" at {rate:.1f} tokens/s" if (rate := report[f"{phase}_tokens_per_second"]) else ""
        for phase in ("prefill", "decode")
    )
    terminal.print_notice(
        f"read {format_count(len(prompt_ids), 'token')}{prefill_rate}, and generated "
        f"{format_count(len(generation.token_ids), 'token')}{decode_rate}, "
        f"on {format_count(model.threads, 'thread')}"
    )


def _make_report(generation: Generation) -> dict[str, Any]:
    def compute_rate(token_count: int, seconds: float) -> float | None:
        return token_count / seconds if seconds else None

    return {
        "prompt_token_ids": generation.prompt_ids,
        "token_ids": generation.token_ids,
        "stop_reason": generation.stop_reason,
        "threads": generation.model.threads,
        "prefill_tokens_per_second": compute_rate(
            len(generation.prompt_ids), generation.prefill_seconds
        ),
        "decode_tokens_per_second": compute_rate(
            generation.decode_count, generation.decode_seconds
        ),
    }
