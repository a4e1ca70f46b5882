"""LLVM's target machines and optimizer. Call these only under `run_on_llvm_thread`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from tir.target.cpus import get_baseline_cpu


@contextmanager
def optimize_module(ir_text: str, machine: llvm.TargetMachine) -> Iterator[llvm.ModuleRef]:
    """Parse `ir_text`, optimize it for `machine`, and yield the module.

    Only scalar passes run, because schedules have already chosen vectorization and unrolling.
    """
    # A context frees its modules, so the module must be closed first, on an error too.
    with llvm.create_context() as context, llvm.parse_assembly(ir_text, context) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_interleaving = options.loop_unrolling = False
        with options, llvm.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's own `close` misses this method, so each call would leak a pipeline.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        yield module


@cache
def create_machine(architecture: str, features: tuple[str, ...]) -> llvm.TargetMachine:
    """Return the LLVM target machine for the baseline CPU of `architecture` plus `features`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(
        cpu=get_baseline_cpu(architecture),
        features=format_features(features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def format_features(features: tuple[str, ...]) -> str:
    return ",".join(f"+{name}" for name in features)
