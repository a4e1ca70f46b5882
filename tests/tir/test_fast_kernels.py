"""Compare optimized kernels, written and scheduled with `tir` only, against numpy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tir

RNG = np.random.default_rng(0)
LANES = 8


def make_random_array(*shape):
    return RNG.standard_normal(shape, np.float32)


def convolve(image, weight):
    windows = sliding_window_view(np.pad(image, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
    return np.einsum("hwcrs,rsck->hwk", windows, weight)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def schedule_register_tile(s, rows, columns, outer_loops, reduction_loops, height=2, vectors=2):
    """Tile `rows` and `columns`. `outer_loops` may include rows.outer and columns.outer."""
    s = (
        s.split(rows, height, "peel")
        .split(columns, vectors * LANES, "peel")
        .split(columns.inner, LANES)
    )
    tile = rows.inner, columns.inner.outer
    s = s.reorder(*outer_loops, *reduction_loops, *tile, columns.inner.inner)
    return s.unroll(*tile).vectorize(columns.inner.inner).cache_write(outer_loops[-1])


def test_zero_skipping_convolution_with_pixel_table_matches_numpy():
    side, channels, filters = 5, 70, 19
    x = tir.placeholder("x", ((side + 2) ** 2, channels))
    pixels = tir.placeholder("pixels", (side * side,), "int32", constant=True)
    w = tir.placeholder("w", (3, 3, channels, filters), constant=True, finite=True)
    r, q, c = tir.axis("r", 3), tir.axis("q", 3), tir.axis("c", channels)

    def compute_output(p, k):
        corner = tir.clamped_index(pixels[p], side * (side + 2) - 2)
        return tir.maximum(tir.sum(x[corner + r * (side + 2) + q, c] * w[r, q, c, k], r, q, c), 0)

    y = tir.compute("y", (side * side, filters), compute_output)
    s = tir.schedule([x, pixels, w], [y]).cache_read(w, y, "packed")
    packed = s.tensor("packed")
    *depth, k = s.loops(packed)
    s = s.storage(packed, k.outer, *depth, k.inner, split={k: 2 * LANES}).precompute(packed)
    p, k, r, q, c = s.loops(y)
    s = schedule_register_tile(s.split(c, 32), p, k, (k.outer, r, q, c.outer, p.outer), [c.inner])
    s = s.skip_zeros(c.inner, x).prefetch(packed, c.outer, at=p.outer).parallel(k.outer)
    s = s.vectorize(s.loops(s.tensor("mask"))[-1])

    image, weight = (
        np.maximum(make_random_array(side, side, channels), 0),
        make_random_array(*w.shape),
    )
    table = np.add.outer(np.arange(side) * (side + 2), np.arange(side)).astype(np.int32).ravel()
    kernel = tir.build(s, constants={pixels: table, w: weight}, threads=2)
    (actual,) = kernel(np.pad(image, ((1, 1), (1, 1), (0, 0))).reshape(x.shape))
    assert_close(actual, np.maximum(convolve(image, weight), 0).reshape(y.shape))
    assert " in bits(" in str(tir.lower(s)) and "y.partial" in str(tir.lower(s))


def multiply_matrix_row(matrix, position, source):
    """Return row `position` of `matrix @ source`, omitting zero terms."""
    rows = [[source(n) * float(v) for n, v in enumerate(row) if v] for row in matrix]
    return tir.choose(position, [sum(terms[1:], terms[0]) for terms in rows])


def test_tiled_winograd_matches_direct_convolution():
    points = np.array([0, 1, -1, 2, -2.0])
    vandermonde = [np.vstack([np.vander(points, n, True), np.eye(n)[-1]]) for n in (3, 4, 6)]
    weight_transform, output_transform, input_transform = (
        vandermonde[0],
        vandermonde[1].T,
        np.linalg.inv(vandermonde[2]).T.round(9),
    )
    height, width, channels, filters, tiles_per_row = 7, 10, 11, 19, 3
    x = tir.placeholder("x", (height, width, channels))
    w = tir.placeholder("w", (3, 3, channels, filters), constant=True)
    c = tir.axis("c", channels)

    def transform_2d(name, shape, matrix, source):
        return tir.compute(
            name,
            shape,
            lambda a, b, t, k: multiply_matrix_row(
                matrix, a, lambda i: multiply_matrix_row(matrix, b, lambda j: source(i, j, t, k))
            ),
        )

    u = transform_2d("u", (6, 6, channels, filters), weight_transform, lambda *at: w[at])
    v = transform_2d(
        "v",
        (6, 6, 6, channels),
        input_transform,
        lambda i, j, t, c: x.padded(0)[
            t // tiles_per_row * 4 + i - 1, t % tiles_per_row * 4 + j - 1, c
        ],
    )
    m = tir.compute(
        "m", (6, 6, 6, filters), lambda a, b, t, k: tir.sum(v[a, b, t, c] * u[a, b, c, k], c)
    )
    tiles = transform_2d("tiles", (4, 4, 6, filters), output_transform, lambda *at: m[at])
    y = tir.compute(
        "y",
        (height, width, filters),
        lambda h, w, k: tiles[h % 4, w % 4, h // 4 * tiles_per_row + w // 4, k],
    )

    s = tir.schedule([x, w], [y]).inline(tiles).precompute(u)
    h, w_, k = s.loops(y)
    s = (
        s.split(h, 4)
        .split(w_, 4)
        .reorder(h.outer, w_.outer, h.inner, w_.inner)
        .fuse(h.outer, w_.outer)
    )
    block = tir.fused(h.outer, w_.outer)
    s = s.split(block, 4).split(k, LANES).vectorize(k.inner).parallel(block.outer)
    a, b, t, k, c = s.loops(m)
    s = schedule_register_tile(s.compute_at(m, block.outer), t, k, (a, b, k.outer, t.outer), [c])
    c = s.loops(v)[-1]
    s = s.compute_at(v, block.outer).split(c, LANES).vectorize(c.inner)

    image, weight = make_random_array(*x.shape), make_random_array(*w.shape)
    assert_close(tir.build(s, constants={w: weight}, threads=2)(image)[0], convolve(image, weight))
    assert f"allocate v: float32[{36 * 4 * channels}]" in str(tir.lower(s))


def test_fused_inverted_residual_uses_three_row_ring_buffer():
    height, width, channels, expanded_channels = 9, 7, 5, 20
    shapes = {
        "x": (height, width, channels),
        "up": (channels, expanded_channels),
        "taps": (3, 3, expanded_channels),
        "down": (expanded_channels, channels),
    }
    x, up, taps, down = inputs = [tir.placeholder(name, shape) for name, shape in shapes.items()]
    c, d, r, q = (
        tir.axis("c", channels),
        tir.axis("d", expanded_channels),
        tir.axis("r", 3),
        tir.axis("q", 3),
    )
    expanded_shape = (height, width, expanded_channels)
    expanded = tir.compute(
        "expanded",
        expanded_shape,
        lambda h, w, k: tir.maximum(tir.sum(x[h, w, c] * up[c, k], c), 0),
    )
    filtered = tir.compute(
        "filtered",
        expanded_shape,
        lambda h, w, k: tir.sum(expanded.padded(0)[h + r - 1, w + q - 1, k] * taps[r, q, k], r, q),
    )
    y = tir.compute(
        "y", x.shape, lambda h, w, k: x[h, w, k] + tir.sum(filtered[h, w, d] * down[d, k], d)
    )

    s = tir.schedule(inputs, [y])
    for stage in (y, filtered, expanded):
        _, w, k, *reduction_loops = s.loops(stage)
        s = schedule_register_tile(s, w, k, (k.outer, w.outer), reduction_loops)
    h = s.loops(y)[0]
    s = s.split(h, 5).parallel(h.outer).compute_at(filtered, h.inner)
    s = s.compute_at(expanded, h.inner).store_at(expanded, h.outer)

    image, expand_weights, weights, project_weights = arrays = [
        make_random_array(*shape) for shape in shapes.values()
    ]
    inner = convolve(
        np.maximum(image @ expand_weights, 0), weights[..., None] * np.eye(expanded_channels)
    )
    assert_close(tir.build(s, threads=2)(*arrays)[0], image + inner @ project_weights)
    assert f"allocate expanded: float32[{3 * width * expanded_channels}]" in str(tir.lower(s))


def test_blocked_attention_allocates_scores_per_query_block():
    queries, keys, depth = 13, 21, 10
    shapes = {"q": (queries, depth), "k": (depth, keys), "v": (keys, depth)}
    q, k, v = inputs = [tir.placeholder(name, shape) for name, shape in shapes.items()]
    c, t = tir.axis("c", depth), tir.axis("t", keys)
    scores = tir.compute("scores", (queries, keys), lambda i, j: tir.sum(q[i, c] * k[c, j], c))
    row_max = tir.compute("row_max", (queries,), lambda i: tir.reduce("max", scores[i, t], t))
    exponentials = tir.compute("exp", scores.shape, lambda i, j: tir.exp(scores[i, j] - row_max[i]))
    row_sum = tir.compute("row_sum", (queries,), lambda i: tir.sum(exponentials[i, t], t))
    y = tir.compute(
        "y", q.shape, lambda i, j: tir.sum(exponentials[i, t] * v[t, j], t) / row_sum[i]
    )

    s = tir.schedule(inputs, [y])
    block, j, t = s.loops(y)
    s = schedule_register_tile(s.split(block, 4), block.inner, j, (j.outer, block.inner.outer), [t])
    i, j, c = s.loops(scores)
    s = schedule_register_tile(s, i, j, (j.outer, i.outer), [c]).parallel(block.outer)
    for stage in (row_sum, exponentials, row_max):
        t = s.loops(stage)[-1]
        s = s.split(t, LANES).vectorize(t.inner).compute_at(stage, block.outer)
        s = s if stage is exponentials else s.rfactor(t.inner)
    s = s.compute_at(scores, block.outer)

    arrays = [make_random_array(*shape) for shape in shapes.values()]
    weights = np.exp(arrays[0].astype(float) @ arrays[1])
    assert_close(
        tir.build(s, threads=2)(*arrays)[0], weights / weights.sum(1, keepdims=True) @ arrays[2]
    )
    assert f"allocate scores: float32[{4 * keys}]" in str(tir.lower(s))
