"""Write a run's stream and its DRAM images, for another simulator to replay."""

import json
from collections.abc import Sequence
from pathlib import Path

from loopwright_runtime.files import write_atomically
from loopwright_runtime.vta.dram import Allocation
from loopwright_runtime.vta.encoding import decode_stream
from loopwright_runtime.vta.report import RunReport
from loopwright_runtime.vta.simulator import Simulator


def run_and_dump_stream(
    simulator: Simulator, address: int, instruction_count: int, prefix: Path
) -> RunReport:
    """Run a stream as `Simulator.run_stream` does, and write files whose names start with `prefix`.

    In a DRAM image, the file offset is the address. It has the allocations that the run accesses.
    """
    stream = simulator.read_stream(address, instruction_count)
    instructions = decode_stream(stream, simulator.geometry)
    transfers = (x for x in instructions if x.is_transfer and x.x_size and x.y_size)
    accessed = {simulator.find_transfer_allocation(x)[0] for x in transfers}
    accessed.add(simulator.dram.find_allocation(address, len(stream)))
    allocations = sorted(accessed, key=lambda allocation: allocation.address)
    listing = "".join(f"{position} {x}\n" for position, x in enumerate(instructions))
    _write_file(f"{prefix}.stream.bin", stream)
    _write_file(f"{prefix}.stream.txt", listing.encode())
    _write_image(f"{prefix}.before.bin", allocations)
    report = simulator.run_stream(address, instruction_count)
    _write_image(f"{prefix}.after.bin", allocations)
    manifest = {
        "accelerator": str(simulator.geometry),
        "stream_address": address,
        "instruction_count": instruction_count,
        "allocations": [{"address": x.address, "bytes": x.data.size} for x in allocations],
        "counters": report.counters,
    }
    _write_file(f"{prefix}.json", json.dumps(manifest, indent=1).encode())
    return report


def _write_file(path: str, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def _write_image(path: str, allocations: Sequence[Allocation]) -> None:
    with write_atomically(path) as file:
        for allocation in allocations:
            file.seek(allocation.address)
            file.write(allocation.data.data)
