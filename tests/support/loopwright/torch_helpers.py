"""Shared helpers for the tests of the torch.compile backend."""

import pytest
import torch

import loopwright


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    loopwright.metrics(reset=True)
    with torch.no_grad():
        yield


def compile_model(model, **options):
    return torch.compile(model, backend="loopwright", options=options or None)


def get_counts():
    metrics = loopwright.metrics()
    return metrics.compilations, metrics.cache_hits, metrics.fallbacks


def expect_fallback(reason):
    return pytest.warns(loopwright.FallbackWarning, match=reason)
