"""Rename computed symbols, so that workloads which differ only in them share their code."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import tir
from relay_like.backend.compilation.linking import CompiledVariant
from schedules import Stages, Workload
from tir.ir.sizes import Symbol


@dataclass(frozen=True)
class CanonicalWorkload:
    """A `workload` with positional symbols, which `originals` maps to those of the program."""

    workload: Workload
    originals: Mapping[Symbol, Symbol]

    @staticmethod
    def from_workload(workload: Workload, renamed: Container[Symbol]) -> CanonicalWorkload:
        """Rename the symbols of `workload` that are in `renamed`, unless it packs weights."""
        symbols = (
            tir.find_size_symbols(workload) if isinstance(workload, Stages) and renamed else ()
        )
        originals = {
            replace(symbol, name=f"computed.{index}"): symbol
            for index, symbol in enumerate(symbols)
            if symbol in renamed
        }
        bindings = {original: symbol.size for symbol, original in originals.items()}
        return CanonicalWorkload(
            tir.substitute_sizes(workload, bindings) if bindings else workload, originals
        )

    def restore_symbols(self, variant: CompiledVariant) -> CompiledVariant:
        """Return `variant` of the canonical workload, in terms of the program's symbols."""
        if not self.originals:
            return variant
        bindings = {symbol: original.size for symbol, original in self.originals.items()}
        symbols = tuple(self.originals.get(symbol, symbol) for symbol in variant.code.symbols)
        return variant._replace(
            condition=tir.substitute_sizes(variant.condition, bindings),
            code=replace(variant.code, symbols=symbols),
        )
