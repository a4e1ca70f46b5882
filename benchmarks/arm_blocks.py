"""Compare the hot loops of block-quantized matmuls on a Neoverse N1 with their bound.

    python -m benchmarks.arm_blocks [--mca llvm-mca-22]

The bound is the time that the vector pipes need for a loop's dot products, and for the instructions
that any kernel needs with them: four to initialize, convert, scale and add the sum of each block,
and, for one row, one to extract each operand of 4-bit codes. Cycles are llvm-mca's static
estimates, which exclude cache misses. Nothing is measured on real hardware. One row of 8-bit codes
is bound by its loads instead, and by memory well before that.
"""

import argparse
import itertools

import schedules
import tir
from benchmarks.arm import estimate_cycles
from schedules import BlockMatmul, View
from schedules.workloads.block_format import BlockFormat
from tests.support.assembly import find_inner_loops
from tests.support.board import DEFAULT_CPU

ROWS = tir.Dim(1, 512, typical=64)
SHAPES = ((576, 960), (576, 1536), (1536, 576))  # of SmolLM2-135M
BLOCK_SIZE, DOTS_PER_BLOCK, SCALING_INSTRUCTIONS = 32, 8, 4


def make_workload(block_format: BlockFormat) -> BlockMatmul:
    weights = (
        View.from_shape(block_format.words_shape, "uint32", constant=True),
        View.from_shape(block_format.scales_shape, "float16", constant=True),
    )
    a, out = (View.from_shape((ROWS, n)) for n in (block_format.depth, block_format.column_count))
    return BlockMatmul(a, weights, out, block_format, quantizes_data=True)


def find_hot_loop(workload: BlockMatmul, row_count: int, target: tir.Target) -> list[str]:
    """Return the dot-product loop of the default variant of `workload` for `row_count` rows."""
    default = schedules.choose_default_configuration(workload, target, 1)
    variants = schedules.choose_variants(workload, default, target, 1)
    bound = tir.substitute_sizes(variants, {ROWS.symbol: row_count})
    (selected,) = (x for condition, x in bound if all(size >= 1 for size in condition))
    assembly = tir.assembly(schedules.make_schedule(workload, selected, target, 1), target)
    return max(find_inner_loops(assembly), key=count_dot_products)


def count_dot_products(loop: list[str]) -> int:
    return sum(line.startswith("sdot") for line in loop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mca", default="llvm-mca-22")
    mca, target = parser.parse_args().mca, tir.Target.parse(f"llvm -mcpu={DEFAULT_CPU}")
    print("bits  rows  weights   sdot  cycles  bound  ratio  stack")
    for bits, row_count, (depth, width) in itertools.product((4, 8), (1, 128), SHAPES):
        workload = make_workload(BlockFormat(bits, BLOCK_SIZE, depth, width))
        loop = find_hot_loop(workload, row_count, target)
        dot_count, cycles = (
            count_dot_products(loop),
            estimate_cycles(mca, DEFAULT_CPU, "\n".join(loop)),
        )
        per_dot = 1 + SCALING_INSTRUCTIONS / DOTS_PER_BLOCK + (bits == 4 and row_count == 1)
        bound, stack_count = dot_count * per_dot / target.fma_pipes, sum("[sp" in x for x in loop)
        figures = f"{dot_count:4} {cycles:7.1f} {bound:6.1f} {cycles / bound:6.2f} {stack_count:6}"
        print(f"{bits:4} {row_count:5}  {f'{depth}x{width}':9} {figures}")


if __name__ == "__main__":
    main()
