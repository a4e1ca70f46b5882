"""Random graphs with symbolic shapes, against their unoptimized static specializations."""

from random import Random

import pytest

import relay_like
from relay_like import passes
from relay_like.shapes import substitute_module
from tests.support.relay_like.graph_generator import draw_bindings, make_random_dynamic_module
from tests.support.relay_like.graph_helpers import make_feeds
from tests.support.tolerance import assert_close


@pytest.mark.parametrize("seed", range(60))
def test_optimized_graph_matches_each_specialization(seed):
    mod = make_random_dynamic_module(seed)
    for _, optimized in passes.steps(mod):
        relay_like.verify(optimized)
    for bindings in draw_bindings(mod, Random(seed)):
        static = substitute_module(mod, bindings)
        feeds = make_feeds(static)
        assert_close(
            relay_like.evaluate(optimized, None, feeds), relay_like.evaluate(static, None, feeds)
        )


@pytest.mark.parametrize("seed", range(100, 112))
def test_library_matches_each_specialization(seed):
    mod = make_random_dynamic_module(seed)
    *ends, sample, _ = draw_bindings(mod, Random(seed))
    with relay_like.build(mod, threads=2).load(2) as model:
        for bindings in (*ends, sample):
            static = substitute_module(mod, bindings)
            feeds = make_feeds(static)
            outputs = model.run(feeds)
            assert_close(outputs, relay_like.evaluate(static, None, feeds))
        with relay_like.build(static, threads=2).load(2) as static_model:
            assert_close(outputs, static_model.run(feeds))


def test_arm_library_matches_each_specialization(board):
    jobs, references = [], []
    for seed in range(200, 204):
        mod = make_random_dynamic_module(seed)
        library = relay_like.build(mod, target="llvm -mcpu=neoverse-n1", threads=2)
        for bindings in draw_bindings(mod, Random(seed)):
            static = substitute_module(mod, bindings)
            jobs.append((library, make_feeds(static)))
            references.append(relay_like.evaluate(static, None, jobs[-1][1]))
    for outputs, expected in zip(board.run_all(jobs), references, strict=True):
        assert_close(outputs, expected)
