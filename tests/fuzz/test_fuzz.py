import onnx
import pytest

from tests.fuzz.check import check_random_graph
from tests.fuzz.random_graphs import make_random_graph


@pytest.mark.parametrize("seed", range(20))
def test_random_graph_matches_onnx_runtime(seed):
    check_random_graph(seed)


def test_random_graphs_are_valid_and_deterministic_per_seed():
    for seed in range(480, 500):
        model, _ = make_random_graph(seed)
        onnx.checker.check_model(model, full_check=True)
        assert model.graph.output
        assert model == make_random_graph(seed)[0]
