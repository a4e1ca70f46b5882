"""Pool bilinear samples over the bins of image regions."""

import functools
import itertools
import math
from dataclasses import dataclass

import tir
from relay_like.ir.expr import Op, TensorType


@dataclass(frozen=True)
class RegionPool(Op):
    """Combines the weighted pixels of each bin by `combine`, giving [R, bins_y, bins_x, C].

    The operands are the images, [N, H, W, C], each region's image index, and for each spatial axis
    the pixel indices and the weights of the samples, both [2, R, bins, samples]. With two more
    operands, a region uses only that many samples along each axis, and is 0 if it has none.
    """

    name = "region_pool"

    combine: str

    def infer_type(self, *args: TensorType) -> TensorType:
        images, image_indices, rows, _, columns, *_ = args
        shape = (*image_indices.shape, rows.shape[2], columns.shape[2], images.shape[3])
        return TensorType(shape, images.dtype)

    def lower(self, result: TensorType, *args: tir.Tensor) -> tir.Stage:
        images, image_indices, rows, row_weights, columns, column_weights, *counts = args
        batch, height, width, _ = images.shape
        dy, dx = tir.axis("dy", rows.shape[3]), tir.axis("dx", columns.shape[3])

        def compute_sample(r: tir.Expr, y: tir.Expr, x: tir.Expr, c: tir.Expr) -> tir.Expr:
            image = tir.checked_index(image_indices[r], batch)
            terms = [
                row_weights[a, r, y, dy]
                * column_weights[b, r, x, dx]
                * images[
                    image,
                    tir.clamped_index(rows[a, r, y, dy], height),
                    tir.clamped_index(columns[b, r, x, dx], width),
                    c,
                ]
                for a, b in itertools.product(range(2), repeat=2)
            ]
            return functools.reduce(functools.partial(tir.apply, self.combine), terms)

        if not counts:
            return tir.compute(
                self.name,
                result.shape,
                lambda r, y, x, c: tir.reduce(self.combine, compute_sample(r, y, x, c), dy, dx),
            )
        row_counts, column_counts = counts

        def initialize(r: tir.Expr, y: tir.Expr, x: tir.Expr, c: tir.Expr) -> tir.Expr:
            identity = tir.const(-math.inf if self.combine == "max" else 0, result.dtype)
            return tir.where((row_counts[r] > 0) & (column_counts[r] > 0), identity, 0)

        pooled = tir.compute(self.name, result.shape, initialize)
        r, y, x, c = map(tir.axis, "ryxc", result.shape, strict=True)
        return pooled.update(
            [r, y, dy, x, dx, c],
            [r, y, x, c],
            tir.apply(self.combine, pooled[r, y, x, c], compute_sample(r, y, x, c)),
            (tir.cast(dy, "int64") < row_counts[r]) & (tir.cast(dx, "int64") < column_counts[r]),
        )
