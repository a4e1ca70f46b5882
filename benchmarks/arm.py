"""Count a model's instructions on a Neoverse core, and compare its hot loops with the FMA bound.

    python -m benchmarks.arm DIR/resnet50 [--precision fp16] [--compare-direct] [--mca llvm-mca-22]
    python -m benchmarks.arm DIR/resnet50_int8 --cpu neoverse-v2

A counter is inserted in each basic block, and the model runs once on the emulated board
(`make board`) with its input.npz, so the counts are exact. Cycles are llvm-mca's static estimates,
which exclude cache misses and branch mispredictions. Nothing is measured on real hardware.
"""

import argparse
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import schedules
import tir
from benchmarks.race import compute_reference, compute_relative_error, import_model
from relay_like import builder
from tests.support.assembly import Block, parse_basic_blocks
from tests.support.board import DEFAULT_CPU, Board
from tir.linker.toolchain import run_zig

COUNTER_ADDRESS = 0x2000_0000  # an address that is free in a fresh process
HOT_FRACTION = 0.002  # of the multiply-adds; loops below this appear only in the totals
ITERATIONS = 200

_MULTIPLY_ADD_PATTERN = re.compile(
    r"(fmla|fmls|fmadd|fmsub|[su]dot|bfdot|smmla|bfmmla|mla|[su]mlal2?)\s+(?:v\d+\.(\d+))?"
)
_PRODUCTS_PER_LANE = {"sdot": 4, "udot": 4, "bfdot": 2, "smmla": 8, "bfmmla": 4}
_COUNTER_ASSEMBLY = """\tstp x0, x1, [sp, #-16]!
\tmovz x0, #{high}, lsl #16
\tmovk x0, #{low}
\tldr x1, [x0]
\tadd x1, x1, #1
\tstr x1, [x0]
\tldp x0, x1, [sp], #16"""
_RUN_SCRIPT = f"""
import ctypes, mmap, sys, numpy, loopwright_runtime
size, libc = 8 * int(sys.argv[1]), ctypes.CDLL(None)
flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
address = libc.mmap(ctypes.c_void_p({COUNTER_ADDRESS}), size, 3, flags, -1, ctypes.c_long(0))
assert address == {COUNTER_ADDRESS}
output = loopwright_runtime.load("m.so", threads=1).run(dict(numpy.load(sys.argv[2])))[0]
counts = numpy.frombuffer(ctypes.string_at({COUNTER_ADDRESS}, size), "u8")
numpy.savez("result", output=output, counts=counts)
"""


@dataclass(frozen=True)
class BlockProfile:
    kernel: str
    block: Block
    execution_count: int

    @property
    def multiply_add_matches(self) -> list[re.Match[str]]:
        return [
            match
            for line in self.block.instructions
            if (match := _MULTIPLY_ADD_PATTERN.match(line))
        ]

    @property
    def multiply_adds(self) -> int:
        """The executed multiply-add count, including unused vector lanes."""
        lane_counts = (
            int(match[2] or 1) * _PRODUCTS_PER_LANE.get(match[1], 1)
            for match in self.multiply_add_matches
        )
        return self.execution_count * sum(lane_counts)


def profile_blocks(
    model_directory: Path, cpu: str, precision: str, disabled: Sequence[str]
) -> tuple[list[BlockProfile], np.ndarray]:
    """Run the instrumented model. Return the profile of each basic block, and the first output."""
    options = builder.Options.of(f"llvm -mcpu={cpu}", 1, disabled, precision)
    program = builder.plan(
        *import_model(model_directory / "model.onnx", np.load(model_directory / "input.npz")),
        options,
    )
    choices = builder.choose(program, options)
    library = builder.assemble(program, choices, options)
    calls = library.entries[0].calls
    workloads = {
        call.symbol: kernel.workload for call, kernel in zip(calls, program.kernels, strict=True)
    }
    blocks, objects = [], []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for code in dict.fromkeys(library.objects):
            workload = workloads[code.symbol]
            schedule = schedules.make_schedule(workload, choices[workload], options.target, 1)
            text = re.sub(r"\bkernel\b", code.symbol, tir.assembly(schedule, options.target))
            lines = text.splitlines()
            for block in parse_basic_blocks(text):
                high, low = divmod(COUNTER_ADDRESS + 8 * len(blocks), 1 << 16)
                lines[block.start] = (
                    f"{_COUNTER_ASSEMBLY.format(high=high, low=low)}\n{lines[block.start]}"
                )
                shapes_text = " ".join("x".join(map(str, v.shape)) for v in workload.inputs[:2])
                blocks.append((f"{choices[workload].name} {shapes_text}", block))
            (directory / "k.s").write_text(
                "\n".join([".arch armv8.2-a+dotprod+fp16+i8mm+bf16", *lines, ""])
            )
            run_zig(directory, "clang", "-target", options.target.triple, "-c", "k.s", "-o", "k.o")
            objects.append(replace(code, code=(directory / "k.o").read_bytes()))
        replace(library, objects=objects).export_library(directory / "m.so")
        Board.find(cpu if cpu == DEFAULT_CPU else "max").run_script(
            _RUN_SCRIPT, str(len(blocks)), model_directory / "input.npz", cwd=directory
        )
        with np.load(directory / "result.npz") as result:
            counts, output = result["counts"], result["output"]
    return [
        BlockProfile(kernel, block, int(count))
        for (kernel, block), count in zip(blocks, counts, strict=True)
    ], output


@cache
def estimate_cycles(mca: str, cpu: str, loop: str) -> float:
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def report_loops(profiles: Sequence[BlockProfile], mca: str, cpu: str, tolerance: float) -> None:
    total = sum(profile.multiply_adds for profile in profiles)
    pipes = tir.Target.parse(f"llvm -mcpu={cpu}").fma_pipes
    fractions: dict[str, float] = defaultdict(float)
    print(" frac.  cycles  bound  ratio  stack  kernel (llvm-mca: no cache misses)")
    for profile in sorted(profiles, key=lambda profile: -profile.multiply_adds):
        fraction, lines = profile.multiply_adds / total, profile.block.instructions
        if not fraction or not profile.block.is_loop:
            fractions["outside the innermost loops"] += fraction
            continue
        cycles, bound = (
            estimate_cycles(mca, cpu, "\n".join(lines)),
            len(profile.multiply_add_matches) / pipes,
        )
        stack_accesses = sum("[sp" in line for line in lines)
        fractions[f"within {tolerance:.0%} of the bound"] += fraction * (
            cycles <= bound * (1 + tolerance)
        )
        fractions["in loops that use the stack"] += fraction * bool(stack_accesses)
        if fraction >= HOT_FRACTION:
            columns = f"{fraction:6.1%} {cycles:7.1f} {bound:6.1f} {cycles / bound:6.2f}"
            print(f"{columns} {stack_accesses:6}  {profile.kernel}")
    for category, fraction in fractions.items():
        print(f"{fraction:.1%} of the multiply-adds are {category}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--cpu", default=DEFAULT_CPU)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--compare-direct", action="store_true", help="count direct kernels too")
    parser.add_argument("--mca", default="llvm-mca-22")
    parser.add_argument("--slack", type=float, default=0.1, help="allowed fraction over the bound")
    args = parser.parse_args()
    feeds = dict(np.load(args.directory / "input.npz"))
    expected = compute_reference(args.directory / "model.onnx", feeds)
    builds = (
        {"default": (), "direct only": schedules.OPTIONAL_ALGORITHMS}
        if args.compare_direct
        else {"default": ()}
    )
    for name, disabled in builds.items():
        profiles, output = profile_blocks(args.directory, args.cpu, args.precision, disabled)
        if not disabled:
            report_loops(profiles, args.mca, args.cpu, args.slack)
        instructions = sum(
            profile.execution_count * len(profile.block.instructions) for profile in profiles
        )
        multiply_adds = sum(profile.multiply_adds for profile in profiles)
        error = compute_relative_error(output, expected)
        totals = (
            f"{instructions / 1e6:.0f} M instructions, {multiply_adds / 1e6:.0f} M multiply-adds"
        )
        print(f"{name}: {totals}, error {error:.1e}")


if __name__ == "__main__":
    main()
