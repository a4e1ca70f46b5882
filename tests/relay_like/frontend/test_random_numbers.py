"""Random operators: the generator's test vectors, distributions, and reproducibility."""

import math

import numpy as np
import pytest
import torch

import relay_like
from relay_like import Module
from relay_like.ops.random_numbers import Threefry
from tests.support.relay_like.onnx_models import parse_model

COUNT = 40_000
# Dvoretzky-Kiefer-Wolfowitz: a correct generator exceeds this distance with probability 1e-6.
MAX_DISTANCE = math.sqrt(math.log(2e6) / (2 * COUNT))
WEIGHTS = np.float32([0, 1, 2, 0, 5, 0])


def compute_normal_cdf(x, mean=0, scale=1):
    return torch.special.ndtr(torch.from_numpy((x - mean) / scale)).numpy()


def make_discrete_cdf(probabilities, first=0):
    return lambda x: np.cumsum(probabilities)[(x - first).astype(int)]


def assert_distribution(samples, cdf):
    values, counts = np.unique(samples.astype("float64"), return_counts=True)
    assert samples.size == COUNT
    assert abs(np.cumsum(counts) / COUNT - cdf(values)).max() < MAX_DISTANCE


def test_threefry_matches_published_vectors():
    """The vectors are those of Random123 for threefry2x32 with 20 rounds."""
    key, counter = (relay_like.var(name, (), "uint64") for name in ("key", "counter"))
    model = relay_like.build(Module.of([key, counter], Threefry((3, 11))(key, counter))).load()
    for key_value, counter_value, expected in [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ]:
        feeds = {"key": np.uint64(key_value), "counter": np.uint64((counter_value - 14) % 2**64)}
        assert model.run(feeds)[0][1, 3] == expected


@pytest.fixture(scope="module")
def library():
    model = parse_model(
        f"""(float[{COUNT}] x, float[1, 6] logits, bool training) => (float[] a, float[] b,
            float[] c, float16[] d, double[] e, int32[] f, int32[] g, float[] h, bool[] mask) {{
            a = RandomNormalLike(x)
            b = RandomNormalLike(x)
            c = RandomUniform<shape=[200, 200], low=-1.0, high=3.0>()
            d = RandomUniformLike<dtype=10>(x)
            e = RandomNormal<shape=[{COUNT}], dtype=11, mean=2.0, scale=3.0>()
            f = Bernoulli<dtype=6>(x)
            g = Multinomial<sample_size={COUNT}>(logits)
            ratio = Constant<value_float=0.25>()
            h, mask = Dropout(x, ratio, training)
        }}"""
    )
    return relay_like.build(*relay_like.from_onnx(model), threads=2)


def run_model(model, training=True):
    with np.errstate(divide="ignore"):
        logits = np.log(WEIGHTS[None])
    x = np.full(COUNT, 0.3, "float32")
    return model.run({"x": x, "logits": logits, "training": np.bool_(training)})


def test_onnx_operators_have_their_distributions(library):
    model = library.load()
    a, b, c, d, e, f, g, h, mask = run_model(model)
    assert_distribution(a, compute_normal_cdf)
    assert_distribution((a + b) / math.sqrt(2), compute_normal_cdf)  # They are independent.
    assert_distribution((a + np.roll(a, 1)) / math.sqrt(2), compute_normal_cdf)
    assert_distribution(c, lambda x: (x + 1) / 4)
    assert_distribution(d, lambda x: x)
    assert_distribution(e, lambda x: compute_normal_cdf(x, 2, 3))
    assert_distribution(f, make_discrete_cdf([0.7, 0.3]))
    assert_distribution(g, make_discrete_cdf(WEIGHTS / 8))
    assert_distribution(mask, make_discrete_cdf([0.25, 0.75]))
    assert d.max() < 1
    assert WEIGHTS[g].all()
    np.testing.assert_allclose(h, mask * 0.4, rtol=1e-6)
    *_, h, mask = run_model(model, training=False)
    assert mask.all()
    np.testing.assert_array_equal(h, np.float32(0.3))


def test_seed_and_run_index_determine_the_values(library):
    results = []
    for threads, seed in [(1, 7), (2, 7), (2, 8)]:
        model = library.load(threads=threads)
        model.set_seed(seed)
        results.append([run_model(model), run_model(model)])
    np.testing.assert_equal(results[0], results[1])
    for other in (results[0][1], results[2][0]):
        assert_distribution((results[0][0][0] - other[0]) / math.sqrt(2), compute_normal_cdf)


def test_seed_attribute_selects_the_values_and_iterations_differ():
    model = parse_model(
        """(int64 n) => (float[] a, float[] b, float[] c, float[] rows) {
            a = RandomUniform<shape=[8], seed=1.0>()
            b = RandomUniform<shape=[8], seed=2.0>()
            c = RandomUniform<shape=[8], seed=1.0>()
            count = Constant<value_int=300>()
            rows = Loop(count, "") <body = body (int64 i, bool go) => (bool again, float[8] row) {
                again = Identity(go)
                row = RandomUniform<shape=[8]>()
            }>
        }"""
    )
    a, b, c, rows = relay_like.evaluate(*relay_like.from_onnx(model), {"n": np.int64(0)})
    np.testing.assert_array_equal(a, c)
    assert len(np.unique([a, b, *rows], axis=0)) == 302


def test_seeded_node_draws_other_values_in_each_unrolled_iteration():
    model = parse_model(
        """(float[3] x) => (float[] looped, float[] scanned) {
            count = Constant<value_int=3>()
            looped = Loop(count, "") <body = l (int64 i, bool go) => (bool again, float[8] row) {
                again = Identity(go)
                row = RandomUniform<shape=[8], seed=1.0>()
            }>
            scanned = Scan(x) <num_scan_inputs=1, body = s (float item) => (float[8] row) {
                row = RandomUniform<shape=[8], seed=2.0>()
            }>
        }"""
    )
    outputs = relay_like.evaluate(*relay_like.from_onnx(model), {"x": np.zeros(3, np.float32)})
    assert len(np.unique(np.concatenate(outputs), axis=0)) == 6


def test_aten_operators_have_their_distributions():
    class Draws(torch.nn.Module):
        def forward(self, x, weights):
            pairs = torch.multinomial(weights.expand(COUNT, 6), 2)
            return (
                *(torch.rand(COUNT), torch.rand_like(x), x.clone().uniform_(2, 4) / 2 - 1),
                *(torch.randn(COUNT), torch.randn_like(x), (torch.normal(x, 2.0) - x) / 2),
                *(torch.randint(-2, 3, (COUNT,)), torch.randint_like(x, 5) - 2),
                *(torch.bernoulli(x), torch.nn.functional.dropout(x, 0.7, True) > 0),
                *(torch.multinomial(weights, COUNT, True), pairs[:, 0], pairs[:, 1]),
                *(x.clone().exponential_(2), torch.randperm(50)),
            )

    feeds = {"x": np.full(COUNT, 0.3, "float32"), "weights": WEIGHTS}
    imported = relay_like.from_pytorch(Draws().eval(), tuple(map(torch.from_numpy, feeds.values())))
    *draws, second, exponential, permutation = relay_like.evaluate(*imported, feeds)
    cdfs = [
        *[lambda x: x] * 3,
        *[compute_normal_cdf] * 3,
        *[make_discrete_cdf([0.2] * 5, -2)] * 2,
        *[make_discrete_cdf([0.7, 0.3])] * 2,
        *[make_discrete_cdf(WEIGHTS / 8)] * 2,
    ]
    for samples, cdf in zip(draws, cdfs, strict=True):
        assert_distribution(samples, cdf)
    assert_distribution(exponential, lambda x: 1 - np.exp(-2 * x))
    assert (second != draws[-1]).all()
    assert WEIGHTS[second].all()
    assert sorted(permutation) == list(range(50)) != list(permutation)
