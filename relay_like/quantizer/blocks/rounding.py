"""Round a matrix to block-quantized codes that minimize the error of its products."""

from contextlib import closing

import numpy as np

from loopwright_runtime.cpu import count_usable_cores
from relay_like.ir.expr import Array, Constant
from relay_like.ops.block_quantized import BlockMatrix
from schedules.workloads.block_data import HALF_SIZE, MAX_CODE, MAX_ROUNDING_NORM
from schedules.workloads.block_format import (
    MAX_WEIGHT_NORM,
    PANEL_WIDTH,
    BlockFormat,
    interleave_columns,
)
from tir.workers import run_jobs

# By bit count: the candidate codes, before rounding, of the element with the largest magnitude.
PEAK_CODES = {4: (-8, -6.8, -7.2, -7.6, -8.4, -8.8, 7, 7.4), 8: (-128, -127, -126)}
ELEMENTS_PER_JOB = 1 << 17  # The temporaries stay in cache.
DAMPING = 0.002  # Added to the moments' diagonal, relative to its mean.
FLOAT16_PEAK_RANGE = (2.0**-10, 2.0**15)  # The largest magnitudes that float16 scales resolve.
MAX_THREADS = 8


def quantize_matrix(
    columns: Array, block_format: BlockFormat, moments: Array | None = None
) -> BlockMatrix:
    """Quantize the finite `columns`, [N, K], to `block_format`.

    `moments`, [chunks, chunk size, chunk size], are the second moments of the data that the matrix
    multiplies. With them, scales minimize the error weighted by each channel's mean square, and
    each element's rounding error is compensated by the chunk's remaining elements, as in GPTQ.
    """
    rounder = _Rounder(block_format, moments)
    scale_dtype = _choose_scale_dtype(columns, block_format)
    words = np.empty(block_format.words_shape, np.uint32)
    scales = np.empty(block_format.scales_shape, scale_dtype)
    panel_step = max(ELEMENTS_PER_JOB // (block_format.depth * PANEL_WIDTH), 1)

    def quantize_panels(start: int) -> None:
        part = columns[start * PANEL_WIDTH :][: panel_step * PANEL_WIDTH]
        codes, part_scales = rounder.round_columns(part, scale_dtype)
        words[start:][:panel_step] = block_format.pack_codes(codes)
        scales[start:][:panel_step] = interleave_columns(part_scales)

    starts = range(0, block_format.panel_count, panel_step)
    worker_count = min(count_usable_cores(), MAX_THREADS, len(starts)) - 1
    with closing(run_jobs(quantize_panels, starts, worker_count, use_threads=True)) as results:
        for _ in results:
            pass
    return BlockMatrix(block_format, (Constant(words), Constant(scales)))


def _choose_scale_dtype(columns: Array, block_format: BlockFormat) -> str:
    """Return float16 if it suits every column, and every block of channels, that is not zero.

    A small one of either can matter as much as a large one, if other layers scale it up.
    """
    channel_peaks, column_peaks = (np.maximum(columns.max(n), -columns.min(n)) for n in (0, 1))
    block_peaks = block_format.split_blocks(channel_peaks[None])[0].max(1)
    peaks, (low, high) = np.concatenate([block_peaks, column_peaks]), FLOAT16_PEAK_RANGE
    return "float16" if ((peaks == 0) | (peaks >= low) & (peaks < high)).all() else "float32"


class _Rounder:
    """Rounds arrays of [padded block, blocks, columns], so every reduction adds whole rows."""

    def __init__(self, block_format: BlockFormat, moments: Array | None) -> None:
        self.block_format, size = block_format, block_format.chunk_size
        self.limit = 1 << (block_format.bits - 1)
        self.importance = np.ones((block_format.padded_block_size, 1), np.float32)
        self.feedback: tuple[Array, Array] | None = None
        if moments is None:
            return
        if block_format.is_rotated:
            moments = _rotate_rows(_rotate_rows(moments, size).mT, size)
        diagonal = np.einsum("cii->ci", moments)
        mean = diagonal.mean() or 1
        moments = moments / mean + DAMPING * np.eye(size)
        importance = (diagonal / mean + DAMPING).reshape(block_format.block_count, -1)
        self.importance = importance.T.astype(np.float32)
        order = np.argsort(-diagonal, kind="stable")  # The important channels are rounded first.
        chunks = np.arange(len(order))[:, None, None]
        moments = moments[chunks, order[:, :, None], order[:, None, :]]
        lower = np.linalg.cholesky(np.linalg.inv(moments))
        lower /= np.einsum("cii->ci", lower)[:, None, :]
        self.feedback = order, lower.astype(np.float32)

    def round_columns(self, columns: Array, scale_dtype: str) -> tuple[Array, Array]:
        """Return the int8 codes, [N, blocks, padded block], and the scales, [N, blocks]."""
        block_format, size = self.block_format, self.block_format.chunk_size
        values = np.array(block_format.split_blocks(columns).T, np.float32, order="C")
        if block_format.is_rotated:
            chunks = values.reshape(block_format.chunks_per_block, size, -1)
            values = _rotate_rows(chunks / size, size).reshape(values.shape)
        if block_format.is_bounded:
            scales = _find_bounded_scales(values, scale_dtype)
        else:
            scales = self._search_scales(values).astype(scale_dtype)
        values /= np.where(scales == 0, np.inf, scales.astype(np.float32))
        adjusted = self.feedback and self._round_with_feedback(values, *self.feedback)
        codes = self._round(values)
        if adjusted is not None:
            is_valid = not block_format.is_bounded or _measure_norms(adjusted) <= MAX_WEIGHT_NORM
            np.copyto(codes, adjusted, where=is_valid)
        return codes.astype(np.int8).T, scales.T

    def _round(self, values: Array) -> Array:
        return np.clip(np.rint(values, out=values), -self.limit, self.limit - 1, out=values)

    def _search_scales(self, values: Array) -> Array:
        """Return the least-squares scale of the candidate rounding with the least error."""
        low, high = values.min(0), values.max(0)
        peak = np.where(high > -low, high, low)
        normalized = values / np.where(peak == 0, 1, peak)
        weighted = normalized * self.importance[..., None]
        best_gain, best_scale, codes = np.zeros_like(peak), np.zeros_like(peak), values.copy()
        for peak_code in PEAK_CODES[self.block_format.bits]:
            self._round(np.multiply(normalized, np.float32(peak_code), out=codes))
            product = np.einsum("ebn,ebn->bn", weighted, codes)
            norm = np.einsum("ebn,eb->bn", np.square(codes, out=codes), self.importance)
            scale = product / np.where(norm == 0, 1, norm)
            gain = scale * product
            np.copyto(best_scale, scale, where=gain > best_gain)
            np.maximum(best_gain, gain, out=best_gain)
        return np.asarray(best_scale * peak)

    def _round_with_feedback(self, values: Array, order: Array, lower: Array) -> Array:
        chunk_count, size = order.shape
        chunks = np.arange(chunk_count)[:, None]
        targets = values.swapaxes(0, 1).reshape(chunk_count, size, -1)[chunks, order]
        errors, codes = np.empty_like(targets), np.empty_like(targets)
        for index in range(size):
            target = targets[:, index]
            target -= np.einsum("cj,cjn->cn", lower[:, index, :index], errors[:, :index])
            codes[chunks[:, 0], order[:, index]] = rounded = self._round(target.copy())
            np.subtract(target, rounded, out=errors[:, index])
        return codes.reshape(values.shape[1], len(values), -1).swapaxes(0, 1)


def _rotate_rows(chunks: Array, size: int) -> Array:
    """Multiply the Hadamard matrix of `size` by each matrix of `chunks`, [count, size, width]."""
    for level in range(size.bit_length() - 1):
        pairs = chunks.reshape(len(chunks), 1 << level, 2, -1)
        rotated = np.empty_like(pairs)
        np.add(pairs[:, :, 0], pairs[:, :, 1], out=rotated[:, :, 0])
        np.subtract(pairs[:, :, 0], pairs[:, :, 1], out=rotated[:, :, 1])
        chunks = rotated.reshape(chunks.shape)
    return chunks


def _measure_norms(values: Array) -> Array:
    """Return the larger norm of the two halves of each block of `values`."""
    halves = values.reshape(2, HALF_SIZE, *values.shape[1:])
    return np.asarray(np.sqrt(np.einsum("hebn,hebn->hbn", halves, halves, dtype=float).max(0)))


def _find_bounded_scales(values: Array, dtype: str) -> Array:
    """Return the smallest scales with which the rounded `values` meet `MAX_WEIGHT_NORM`."""
    by_norm = _measure_norms(values) / (MAX_WEIGHT_NORM - MAX_ROUNDING_NORM)
    minimum = np.maximum(by_norm, np.abs(values).max(0) / MAX_CODE)
    scales = minimum.astype(dtype)
    return np.asarray(
        np.where(scales < minimum, np.nextafter(scales, np.array(np.inf, dtype)), scales)
    )
