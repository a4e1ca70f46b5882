"""Run networks on the simulated VTA, and compare ResNet-18 with TVM's published counters.

    python -m benchmarks.vta DIR/resnet18 [DIR/resnet50 ...] [--crops 200] [--exact]

Each directory is from `benchmarks.make_models`; a dynamic model is fixed to the shape of its input.
Cycles are the simulator's, and are not a measurement of any board.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import relay_like
from benchmarks.make_models import load_photographs
from benchmarks.quantization import (
    CALIBRATION_CROPS,
    CALIBRATION_PHOTOS,
    HELD_OUT_PHOTOS,
    make_random_crops,
)
from loopwright_runtime import Model
from loopwright_runtime.vta import RunReport, sum_counters
from loopwright_runtime.vta.report import TRAFFIC_COUNTER_NAMES
from relay_like.inspection.compare import compare

TARGET = "llvm -accelerator=vta"
# TVM's tutorial, which offloads the 19 convolutions after the first and the 8 residual additions.
TVM_RESNET18_COUNTERS = {
    "inp_load_nbytes": 5549568,
    "wgt_load_nbytes": 12763136,
    "acc_load_nbytes": 6051840,
    "uop_load_nbytes": 22864,
    "out_store_nbytes": 2433536,
    "gemm_counter": 6623232,
    "alu_counter": 699328,
}


def count_traffic(counters: dict[str, int]) -> int:
    return sum(counters[name] for name in TRAFFIC_COUNTER_NAMES)


def print_summary(label: str, reports: list[RunReport]) -> None:
    counters, serial_cycles = sum_counters(reports), sum(x.serial_cycle_count for x in reports)
    steps, cycles = counters["gemm_counter"], counters["cycle_count"]
    print(
        f"  {label}: {steps:,} GEMM steps, {count_traffic(counters) / 1e6:.2f} MB; "
        f"{cycles:,} cycles (GEMM busy {steps / cycles:.1%}), "
        f"{serial_cycles:,} without overlap ({steps / serial_cycles:.1%})"
    )


def compare_with_tvm(reports: list[RunReport]) -> None:
    body = reports[1:-1]  # without the first convolution and the classifier
    print_summary("TVM's layers", body)
    counters = sum_counters(body)
    rows = [(name, counters[name], value) for name, value in TVM_RESNET18_COUNTERS.items()]
    rows.append(("all traffic", count_traffic(counters), count_traffic(TVM_RESNET18_COUNTERS)))
    for name, actual, published in rows:
        print(f"    {name:18}{actual:12,}   TVM {published:12,}   {actual / published:.4f}x")


def compute_logits(model: Model, images: np.ndarray) -> np.ndarray:
    return np.concatenate([model.run({"input": image})[0] for image in images])


def compare_accuracy(imported: tuple, quantized: tuple, samples: list, crop_count: int) -> None:
    """Print the agreement with fp32. The CPU computes the accelerator's integers, much faster."""
    images = make_random_crops(HELD_OUT_PHOTOS, crop_count)
    expected = compute_logits(relay_like.build(*imported).load(), images)
    for label, module in ("vta", quantized), ("cpu int8", relay_like.quantize(*imported, samples)):
        logits = compute_logits(relay_like.build(*module).load(), images)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        agreement = np.mean(logits.argmax(1) == expected.argmax(1))
        print(f"  {label}: logit error {error:.1%}, top-1 agreement {agreement:.1%}")


def run_network(directory: Path, arguments: argparse.Namespace) -> None:
    feeds = dict(np.load(directory / "input.npz"))
    shapes = {name: array.shape for name, array in feeds.items()}
    imported = relay_like.from_onnx(directory / "model.onnx", shape=shapes)
    is_classifier = imported[0].main.outputs[0].shape == (1, 1000)
    samples = [feeds]
    if is_classifier:
        samples = [{"input": x} for x in make_random_crops(CALIBRATION_PHOTOS, CALIBRATION_CROPS)]
        feeds = {"input": load_photographs()[:1]}  # the cat, which is not calibrated on
    quantized = relay_like.quantize(*imported, samples, target=TARGET)
    model = relay_like.build(*quantized, TARGET).load(1)
    start = time.perf_counter()
    actual = model.run(feeds)[0]
    seconds, reports = time.perf_counter() - start, model.get_accelerator_reports()
    print(f"{directory.name}: {len(reports)} offloaded kernels, simulated in {seconds:.2f} s")
    print_summary("all layers", reports)
    if directory.name == "resnet18":
        compare_with_tvm(reports)
    expected, on_cpu = (relay_like.build(*x).load().run(feeds)[0] for x in (imported, quantized))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"  error {error:.1%}; equal to the same module on the CPU: {(actual == on_cpu).all()}")
    if arguments.exact:
        explanation = relay_like.explain(*quantized, TARGET)
        pairs = zip(explanation.kernels, compare(explanation, feeds).kernels, strict=True)
        errors = [x.error for kernel, x in pairs if kernel["workload"] == "offloaded"]
        print(f"  {errors.count(0)} of {len(errors)} offloaded kernels equal the interpreter")
    if is_classifier:
        print(f"  the cat is class {actual.argmax()}, and {expected.argmax()} in fp32")
        if arguments.crops:
            compare_accuracy(imported, quantized, samples, arguments.crops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--crops", type=int, default=200, help="for accuracy; 0 skips it")
    parser.add_argument("--exact", action="store_true", help="check kernels by the interpreter")
    parsed = parser.parse_args()
    for model_directory in parsed.directories:
        run_network(model_directory, parsed)
