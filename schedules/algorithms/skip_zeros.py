"""A variant of `Direct` that skips the multiply-adds whose activations are zero."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from schedules.algorithm import Algorithm
from schedules.algorithms.direct import Direct
from schedules.components.gemm import GemmProblem, make_gemm_problem
from schedules.components.gemm_stages import GemmStages
from schedules.components.register_tile import Tile
from schedules.knobs import check_choice, check_condition, optional_knob
from schedules.machine import Machine
from schedules.workloads.definitions import Conv, Matmul, Workload
from tir import Loop, Schedule, sizes
from tir.ir import dtypes

MASK_WIDTHS = (64, 32, 16)
MIN_DENSE_IN_BOUNDS_FRACTION = 0.8  # below this, padding alone provides enough zeros
MAX_UNROLLED_MASKS = 16
# The exponent that converts a count of adjacent rows to a count of statistically independent rows
# decreases with the logarithm of the image's pixel count. Fitted to ResNet activations.
MAX_INDEPENDENCE, MIN_INDEPENDENCE, INDEPENDENCE_SLOPE = 0.9, 0.3, 0.075


def _can_skip_zeros(gemm: GemmProblem) -> bool:
    is_exact = gemm.weight.finite or gemm.accumulator_dtype in dtypes.INTEGERS
    has_rows = gemm.data.strides[-1] == 1 and not gemm.steps_over_last_tap
    return is_exact and gemm.max_sizes[3] >= min(MASK_WIDTHS) and has_rows


def _estimate_nonzero_fraction(row_count: int, gemm: GemmProblem) -> float:
    """Return the fraction of steps at which any of `row_count` adjacent rows is nonzero."""
    independence = max(
        MIN_INDEPENDENCE, MAX_INDEPENDENCE - INDEPENDENCE_SLOPE * math.log(gemm.pixel_count)
    )
    return float(1 - (1 - gemm.density) ** row_count**independence) * gemm.in_bounds_fraction


def _may_pair_across_images(conv: Conv) -> bool:
    """Return whether a pair of float rows may span two images, if the batch is one matrix."""
    batch_size, *image_size, _ = conv.out.shape
    is_aligned = batch_size == 1 or sizes.compute_product(image_size) % 2 == 0
    return not is_aligned and conv.data.dtype not in dtypes.INTEGERS


def can_pair_rows(workload: Workload) -> bool:
    """Return whether pairing keeps each sample of `workload` independent of the others.

    A paired row's summation order depends on the other row's zeros. Float rows are therefore paired
    only within one image, or in a matmul whose rows are all from one sample. For this reason, a
    dynamic convolution whose pixel count may be odd uses one matrix per image.
    """
    assert isinstance(workload, Conv | Matmul)
    if workload.inputs[0].dtype in dtypes.INTEGERS:
        return True
    if isinstance(workload, Matmul):
        return workload.is_single_sample
    return not _may_pair_across_images(workload) or not sizes.is_static(workload.out.shape)


@dataclass(frozen=True)
class SkipZeros(Direct):
    """A GEMM whose tiles iterate over the set bits of one nonzero mask per panel.

    With `paired`, two rows run their common nonzero steps together, and the others separately.
    """

    name = "skip_zeros"
    min_uncalibrated_saving = 0.25
    prefetch_modes = ("tile",)
    can_unroll_steps = False
    panel_tail = "guard"
    extra_data_passes = 1  # computes the nonzero mask

    paired: bool = optional_knob("paired", False)

    @classmethod
    def space(cls, workload: Workload, machine: Machine) -> Iterator[Self]:
        # A sequence-first input has its batch on axis 1, which `is_single_sample` does not detect.
        is_float_matmul = isinstance(workload, Matmul) and workload.a.dtype not in dtypes.INTEGERS
        for configuration in super().space(workload, machine):
            yield configuration
            if configuration.rows == 2 and can_pair_rows(workload) and not is_float_matmul:
                yield replace(configuration, paired=True)

    def _is_per_image(self, workload: Workload) -> bool:
        return self.paired and isinstance(workload, Conv) and _may_pair_across_images(workload)

    def list_size_variants(self, workload: Workload, machine: Machine) -> Iterator[Algorithm]:
        """Yield variants that include `Direct`, which streams weights faster for few rows."""
        yield from super().list_size_variants(workload, machine)
        assert isinstance(workload, Conv | Matmul)
        gemm, tile = make_gemm_problem(workload, machine.target), Tile(self.rows, self.vectors)
        panel = Direct._list_panel_sizes(gemm, tile, machine)[-1]
        dense = Direct(self.rows, self.vectors, panel, self.block, self.slices, self.prefetch)
        yield from dense.list_size_variants(workload, machine)

    def _list_variant_heights(self, gemm: GemmProblem, machine: Machine) -> Iterable[int]:
        return (self.rows,) if self.paired else super()._list_variant_heights(gemm, machine)

    @classmethod
    def _generate_tiles(
        cls, machine: Machine, row_count: int, vector_count: int, max_rows: int
    ) -> Iterator[Tile]:
        return Tile.generate_candidates(
            machine, row_count, vector_count, sparse=True, max_rows=max_rows
        )

    @classmethod
    def _is_applicable(cls, gemm: GemmProblem) -> bool:
        return _can_skip_zeros(gemm) and (
            gemm.density < 1 or gemm.in_bounds_fraction < MIN_DENSE_IN_BOUNDS_FRACTION
        )

    def check_legal(self, workload: Workload, machine: Machine) -> None:
        super().check_legal(workload, machine)
        check_choice("paired", self.paired, (False, True) if self.rows == 2 else (False,))
        check_condition(
            not self.paired or can_pair_rows(workload),
            "paired=True would pair rows from different samples",
        )

    def _check_panel(self, gemm: GemmProblem) -> None:
        check_condition(
            _can_skip_zeros(gemm),
            f"skip_zeros requires finite weights and contiguous rows of {min(MASK_WIDTHS)}+ steps",
        )
        check_choice("panel", self.panel, MASK_WIDTHS)

    @classmethod
    def _list_panel_sizes(cls, gemm: GemmProblem, tile: Tile, machine: Machine) -> list[int]:
        """Return the largest mask width whose panel fits in L1, since accesses are irregular."""
        row_bytes = tile.vectors * machine.target.vector_bytes
        return [
            next((n for n in MASK_WIDTHS if machine.fits_in_l1(n * row_bytes)), min(MASK_WIDTHS))
        ]

    @classmethod
    def _estimate_tile_cycles(
        cls, tile: Tile, gemm: GemmProblem, machine: Machine, steps: float, streaming: bool = False
    ) -> float:
        return tile.estimate_cycles(
            machine, steps * _estimate_nonzero_fraction(tile.rows, gemm), sparse=True
        )

    def _estimate_configured_tile_cycles(
        self, tile: Tile, gemm: GemmProblem, machine: Machine, steps: float, streaming: bool
    ) -> float:
        if not self.paired or tile.rows == 1:
            return self._estimate_tile_cycles(tile, gemm, machine, steps)
        unpaired_fraction = 2 * (
            _estimate_nonzero_fraction(2, gemm) - _estimate_nonzero_fraction(1, gemm)
        )
        cycles = tile.estimate_cycles(
            machine, steps * (_estimate_nonzero_fraction(2, gemm) - unpaired_fraction), sparse=True
        )
        cycles += (
            steps
            * unpaired_fraction
            * Tile(1, tile.vectors).estimate_step_cycles(machine, sparse=True)
        )
        # A wide core recovers from the mispredicted loop exit while multiply-adds are in flight.
        exposed_fraction = min(1, machine.costs.narrow_issue_width / machine.target.issue_width)
        return cycles + 2 * exposed_fraction * machine.target.mispredict_cycles

    def _split_reduction(self, gemm: GemmProblem) -> tuple[int, int]:
        return len(gemm.taps), self.panel

    def _refine_schedule(
        self,
        s: Schedule,
        machine: Machine,
        stages: GemmStages,
        rows: Loop,
        depth: Loop,
        task: Loop,
    ) -> Schedule:
        pair: dict[str, Any] = {"pair": rows} if self.paired else {}
        s = s.skip_zeros(depth, stages.data, **pair)
        mask = s.tensor("mask")
        *_, mask_index, bit = s.loops(mask)
        step_count = stages.data.shape[-1]
        has_tail = isinstance(step_count, int) and step_count % self.panel
        if has_tail and mask.shape[-1] <= MAX_UNROLLED_MASKS:
            s = s.unroll(mask_index)  # makes the last mask's lane count a constant
        s = s.compute_at(mask, task)
        if machine.target.masked_memory:
            return s.vectorize(bit)
        return s.split(bit, min(MASK_WIDTHS)).unroll(bit.outer).vectorize(bit.inner)
