"""Benchmark the torch.compile backend against eager PyTorch and Inductor on pretrained ResNet-50.

    python -m benchmarks.torch_compile [--threads 1,2]

Inductor needs a C++ compiler. It is timed with its defaults and with frozen weights, and eager
PyTorch in both memory formats. Rounds are interleaved, and calls take and return tensors.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import timm
import torch

import loopwright
from benchmarks.make_models import load_photographs
from benchmarks.race import compute_relative_error, time_calls

ROUNDS = 5


def make_engines(
    model: torch.nn.Module, image: torch.Tensor
) -> dict[str, Callable[[], torch.Tensor]]:
    channels_last = {"memory_format": torch.channels_last}

    def compile_model(**settings: object) -> Callable[[], torch.Tensor]:
        return partial(torch.compile(copy.deepcopy(model), **settings), image)

    return {
        "loopwright": compile_model(backend="loopwright"),
        "eager": partial(model, image),
        "eager_channels_last": partial(
            copy.deepcopy(model).to(**channels_last), image.to(**channels_last)
        ),
        "inductor": compile_model(),
        "inductor_frozen": compile_model(options={"freezing": True}),
    }


@torch.no_grad()
def compare_engines(model: torch.nn.Module, threads: int, excluded: list[str]) -> None:
    torch.compiler.reset()
    torch.set_num_threads(threads)
    image = torch.from_numpy(load_photographs()[:1])
    runs = {name: run for name, run in make_engines(model, image).items() if name not in excluded}
    expected, notes = model(image).numpy().ravel(), {}
    for name, run in runs.items():
        start = time.perf_counter()
        with torch._inductor.config.patch(freezing=name == "inductor_frozen"):  # Dynamo reads it.
            error = compute_relative_error(run().numpy(), expected)
        notes[name] = f"first call {time.perf_counter() - start:5.1f} s   error {error:.1e}"
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.25)  # Wait for the previous engine's threads to stop spinning.
            times[name] += time_calls(run, 0.4)
    loopwright_median = statistics.median(times["loopwright"])
    for name, samples in times.items():
        median = statistics.median(samples)
        summary = f"{1e3 * median:7.2f} ms  {median / loopwright_median:5.2f}x"
        print(f"{threads} thread(s)  {name:20}{summary}   {notes[name]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", default="1,2")
    parser.add_argument("--without", default="", help="engines to exclude, such as inductor")
    args = parser.parse_args()
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    for count in args.threads.split(","):
        compare_engines(resnet, int(count), args.without.split(","))
    print(loopwright.metrics())
