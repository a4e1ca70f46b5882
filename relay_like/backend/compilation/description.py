"""Describe each kernel of a program for `Model.kernels`, profiles and `explain`."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from relay_like.backend.memory import Block, MemoryPlan
from relay_like.backend.program.kernel import Buffer, Kernel
from schedules import Algorithm, Workload
from schedules.variants import Condition
from schedules.workloads.keys import get_workload_kind
from tir import Size, sizes
from tir.ir import dtypes

MAX_LISTED_PRODUCERS = 64  # Per buffer, in the description of each of its consumers.


def describe_kernels(
    kernels: Sequence[Kernel], choices: Mapping[Workload, Algorithm], memory: MemoryPlan
) -> list[dict[str, object]]:
    """Describe each of `kernels`. Profile reports render the kernel graph and arena from this.

    The shape, flops and bytes are evaluated at the typical sizes.
    """
    producers: defaultdict[Buffer, deque[int]] = defaultdict(
        lambda: deque(maxlen=MAX_LISTED_PRODUCERS)
    )
    descriptions = []
    for index, kernel in enumerate(kernels):
        reads = sorted({producer for x in kernel.inputs for producer in producers[x.buffer]})
        written = dict.fromkeys(x.buffer for x in kernel.outputs)
        blocks = [memory.blocks[x] for x in written if x.space == "arena" and not producers[x]]
        for buffer in written:
            producers[buffer].append(index)
        outputs = [x.buffer.index for x in kernel.outputs if x.buffer.space == "output"]
        dependencies = {
            "reads": reads,
            "outputs": outputs,
            "blocks": list(map(_serialize_block, blocks)),
        }
        descriptions.append(_describe_kernel(kernel, choices[kernel.workload]) | dependencies)
    return descriptions


def describe_sizes(kernel: Kernel, convert_size: Callable[[Size], object]) -> dict[str, object]:
    """Return the shape, flops and bytes of `kernel`, with `convert_size` applied to each size."""
    return {
        "shape": list(map(convert_size, kernel.results[0].shape)),
        "flops": convert_size(kernel.workload.count_flops()),
        "bytes": convert_size(_estimate_bytes_accessed(kernel.workload)),
    }


def describe_variant(condition: Condition, configuration: Algorithm) -> dict[str, object]:
    """Return the description of a variant that runs `configuration` where `condition` holds."""
    text = " and ".join(map(_format_requirement, condition))
    return {"algorithm": configuration.name, "knobs": configuration.knobs, "condition": text}


def _format_requirement(size: Size) -> str:
    """Format the condition `size` >= 1 as a comparison with a constant, such as "n <= 4"."""
    constant = dict(sizes.get_terms(size)).get((), 0)
    scale = math.gcd(*(factor for _, factor in sizes.get_terms(size - constant))) or 1
    variable, bound = (size - constant) // scale, sizes.ceildiv(1 - constant, scale)
    return f"{-variable} <= {-bound}" if sizes.get_max(variable) <= 0 else f"{variable} >= {bound}"


def _serialize_block(block: Block) -> dict[str, int]:
    return {"offset": block.offset, "size": block.size, "first": block.first, "last": block.last}


def _estimate_bytes_accessed(workload: Workload) -> Size:
    """Sum the argument sizes of `workload`, each capped at the flop count for lookup tables."""
    flops = workload.count_flops()
    return sum(
        dtypes.get_itemsize(view.dtype) * min(view.stored_size, flops, key=sizes.get_typical)
        for view in (*workload.inputs, *workload.outputs)
    )


def _describe_kernel(kernel: Kernel, choice: Algorithm) -> dict[str, object]:
    return {
        "sources": list(kernel.sources),
        "operators": list(kernel.operators),
        "workload": get_workload_kind(kernel.workload),
        "algorithm": choice.name,
        "knobs": choice.knobs,
        **describe_sizes(kernel, sizes.get_typical),
    }
