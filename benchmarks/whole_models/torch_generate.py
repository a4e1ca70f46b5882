"""Time Hugging Face's `generate` under torch.compile against eager PyTorch, in float32.

    python -m benchmarks.whole_models.torch_generate [--threads 2] [--caches dynamic,static]

Both engines run one module, in interleaved rounds. The first calls, which build, are not timed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loopwright

PROMPTS = ("What is the capital of France?", "Explain, in a few sentences, how a compiler works.")


def get_resident_megabytes() -> float:
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmRSS"].split()[0]) / 1024


def compare_with_eager(
    model: Any, prompts: list[torch.Tensor], cache: str, token_count: int, rounds: int
) -> bool:
    """Print both engines' speeds on the last of `prompts`. Return whether their tokens agree."""

    def generate(forward: Callable[..., Any], prompt: torch.Tensor) -> torch.Tensor:
        model.forward = forward
        counts = {"min_new_tokens": token_count, "max_new_tokens": token_count}
        return model.generate(prompt, do_sample=False, cache_implementation=cache, **counts)

    torch.compiler.reset()
    loopwright.metrics(reset=True)
    eager = model.forward
    compiled = torch.compile(eager, backend="loopwright")
    expected = [generate(eager, prompt) for prompt in prompts]
    megabytes, start = get_resident_megabytes(), time.perf_counter()
    actual = [generate(compiled, prompt) for prompt in prompts]
    is_equal = all(map(torch.equal, actual, expected, strict=True))
    print(
        f"{cache} cache: the first calls took {time.perf_counter() - start:.0f} s and "
        f"{get_resident_megabytes() - megabytes:.0f} MB; tokens equal eager's: {is_equal}",
        flush=True,
    )
    times: dict[Callable[..., Any], list[float]] = {compiled: [], eager: []}
    for _ in range(rounds):
        for forward, samples in times.items():
            time.sleep(0.25)  # Wait for the previous engine's threads to stop spinning.
            start = time.perf_counter()
            generate(forward, prompts[-1])
            samples.append(time.perf_counter() - start)
    speed, eager_speed = (token_count / statistics.median(x) for x in times.values())
    metrics = loopwright.metrics()
    print(
        f"{cache} cache, {torch.get_num_threads()} thread(s): loopwright {speed:.1f} tokens/s, "
        f"eager {eager_speed:.1f}, {speed / eager_speed:.2f}x; {metrics.compilations} builds, "
        f"{metrics.fallbacks} fallbacks",
        flush=True,
    )
    return is_equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--caches", default="dynamic,static")
    parser.add_argument("--tokens", type=int, default=64, help="to generate in each call")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in PROMPTS]
    print(f"the weights take {sum(x.nbytes for x in model.parameters()) / 2**20:.0f} MB")
    caches = args.caches.split(",")
    matches = [compare_with_eager(model, prompts, x, args.tokens, args.rounds) for x in caches]
    if not all(matches):
        sys.exit("the compiled model generated other tokens than eager PyTorch")


if __name__ == "__main__":
    main()
