"""Link many candidates into one library, since linking takes longer than a measurement."""

import io
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.tasks.task import Configuration, Task
from loopwright_runtime import TensorSpec
from loopwright_runtime.measurement.trial import Blob, Blobs, Candidate, compute_digest
from tir import CompiledKernel, Target
from tir.linker.library import Address, Call, EntryPoint, Library


@dataclass(frozen=True)
class LinkedCandidates:
    candidates: Mapping[tuple[Task, Configuration], Candidate]
    blobs: Blobs


def link_candidates(
    compiled_kernels: Mapping[tuple[Task, Configuration], CompiledKernel], target: Target
) -> LinkedCandidates:
    """Link `compiled_kernels` into one library for `target`.

    Each kernel has an entry point named by its index and configuration text, and a second entry
    point if it packs weights. A dynamic kernel is passed the sizes of its task's data as constants.
    """
    entries, objects, entry_fields = [], [], {}
    for index, ((task, configuration), code) in enumerate(compiled_kernels.items()):
        name, data = f"{index} {configuration.text}", task.data
        inputs, outputs = [x.spec for x in data.inputs], [x.spec for x in data.outputs]
        packed = [
            TensorSpec(f"packed {position}", (buffer.bytes,), "uint8")
            for position, buffer in enumerate(code.packed)
        ]
        input_addresses = [
            Address("input", position, x.offset) for position, x in enumerate(data.inputs)
        ]
        output_addresses = [
            Address("output", position, x.offset) for position, x in enumerate(data.outputs)
        ]
        run_addresses = (
            *input_addresses,
            *output_addresses,
            *(Address("input", len(inputs) + position) for position in range(len(packed))),
            *(Address("size", 0, data.bindings.get(x, x.typical)) for x in code.symbols),
        )
        entries.append(
            EntryPoint(name, inputs + packed, outputs, [Call(code.run.symbol, run_addresses)])
        )
        objects.append(code.run)
        if code.pack is not None:
            unused = [Address("arena")] * len(outputs)
            pack_addresses = (
                *input_addresses,
                *unused,
                *(Address("output", position) for position in range(len(packed))),
            )
            entries.append(
                EntryPoint(f"{name} pack", inputs, packed, [Call(code.pack.symbol, pack_addresses)])
            )
            objects.append(code.pack)
        weights = [position for position in data.weights if position in code.run_inputs]
        weights += [
            len(inputs) + position
            for position, buffer in enumerate(code.packed)
            if not buffer.is_cold
        ]
        entry_fields[task, configuration] = (
            name,
            f"{name} pack" if code.pack else None,
            tuple(weights),
        )
    blob = serialize_library(Library(target, objects, entries))
    library = compute_digest(blob)
    return LinkedCandidates(
        {key: Candidate(library, *fields) for key, fields in entry_fields.items()}, {library: blob}
    )


def serialize_library(library: Library) -> Blob:
    file = io.BytesIO()
    library.write(file)
    return file.getvalue()
