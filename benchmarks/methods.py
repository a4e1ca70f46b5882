"""Measure how a model's single-thread speed depends on its input and on the instruction set.

python -m benchmarks.methods inputs DIR/resnet50    # other photographs, and noise
python -m benchmarks.methods no-zeros DIR/resnet50  # each skipping kernel, against the dense one
python -m benchmarks.methods dense DIR/resnet50 --target "llvm -mcpu=x86-64-v3"  # % of peak
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import schedules
from benchmarks.race import compare_engines, import_model
from loopwright.reports.roofline import measure_peak_gflops
from relay_like import builder
from relay_like.backend.program.ir import Program
from tests.support.schedules import harness

ROUNDS = 3


def _plan_program(model_directory: Path, options: builder.Options) -> Program:
    return builder.plan(
        *import_model(model_directory / "model.onnx", np.load(model_directory / "input.npz")),
        options,
    )


def compare_inputs(model_directory: Path, target: str) -> None:
    """Print the speedup over the fastest baseline for each photograph, and for noise."""
    from benchmarks.make_models import PHOTOS, load_photographs  # imports PyTorch

    ((name, sample),) = np.load(model_directory / "input.npz").items()
    images = dict(zip(PHOTOS, load_photographs(sample.shape[-1]), strict=True))
    images["noise"] = np.random.default_rng(0).standard_normal(sample.shape[1:], np.float32)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(model_directory / "model.onnx", directory)
        for label, image in images.items():
            np.savez(Path(directory, "input.npz"), **{name: image[None]})
            rows = compare_engines(
                Path(directory), ["loopwright", "onnxruntime", "openvino"], 1, ROUNDS
            )
            result = rows.pop("loopwright")
            ratio = min(row["ms"] for row in rows.values()) / result["ms"]
            print(f"{label:22} {result['ms']:6.2f} ms  {ratio:.2f}x  error {result['error']:.1e}")


def measure_without_zeros(model_directory: Path, target: str) -> None:
    """Time each zero-skipping kernel against the dense kernel, on input without zeros."""
    options, ratios = builder.Options.of(target, 1), []
    for workload, choice in builder.choose(
        _plan_program(model_directory, options), options
    ).items():
        if choice.name != "skip_zeros":
            continue
        dense_workload = replace(workload, density=1.0)
        dense = schedules.choose_default_configuration(
            dense_workload, options.target, 1, schedules.OPTIONAL_ALGORITHMS
        )
        memory = harness.make_random_memory(dense_workload)
        built = [
            harness.build_kernel(workload, configuration, memory, target, 1)
            for configuration in (choice, dense)
        ]
        times = [
            [
                kernel.model.time(kernel.make_feeds(*arrays), seconds=0.02).best
                for kernel, arrays in built
            ]
            for _ in range(ROUNDS)
        ]
        skipping_seconds, dense_seconds = np.min(times, axis=0)
        ratios.append(skipping_seconds / dense_seconds)
        shapes = " ".join("x".join(map(str, view.shape)) for view in workload.inputs[:2])
        print(f"{ratios[-1]:.2f}x the dense time  {shapes}  {choice.knobs}")
    print(f"median {np.median(ratios):.2f}x, worst {max(ratios):.2f}x")


def measure_dense_efficiency(model_directory: Path, target: str) -> None:
    """Print the fraction of peak FLOP/s that the direct kernels reach on `target`."""
    options = builder.Options.of(target, 1, schedules.OPTIONAL_ALGORITHMS)
    program = _plan_program(model_directory, options)
    choices = builder.choose(program, options)
    with builder.assemble(program, choices, options).load(threads=1) as model:
        seconds = model.profile(dict(np.load(model_directory / "input.npz")))
    peak = measure_peak_gflops(target)
    timed = zip(program.kernels, seconds, strict=True)
    layers = [
        (k.workload.flops, elapsed) for k, elapsed in timed if choices[k.workload].name == "direct"
    ]
    efficiencies = sorted(flops / elapsed / 1e9 / peak for flops, elapsed in layers)
    overall = sum(flops for flops, _ in layers) / sum(elapsed for _, elapsed in layers) / 1e9 / peak
    lowest = ", ".join(f"{efficiency:.0%}" for efficiency in efficiencies[:3])
    print(f"{len(layers)} layers at {overall:.0%} of {peak:.0f} GFLOP/s; the lowest at {lowest}")


if __name__ == "__main__":
    commands = {
        "inputs": compare_inputs,
        "no-zeros": measure_without_zeros,
        "dense": measure_dense_efficiency,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--target", default="llvm")
    args = parser.parse_args()
    commands[args.command](args.directory, args.target)
