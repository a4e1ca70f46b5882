"""PyTorch modules that mutate their inputs, or have other side effects."""

import numpy as np
import pytest
import torch

import relay_like
from relay_like import from_pytorch
from tests.relay_like.frontend.pytorch.test_models import Function, get_import_error
from tests.support.relay_like.onnx_models import make_random_array
from tests.support.tolerance import assert_close


class DecoderStep(torch.nn.Module):
    def forward(self, x, cache, count):
        count += 1
        cache[:, 1:].mT.add_(x[:, :2].mT.double())
        cache.view(-1)[0] = x.sum()
        return cache.sum(0)


def create_inputs(row_count):
    x, cache = (torch.from_numpy(make_random_array(row_count, 3, seed=seed)) for seed in (1, 2))
    return {"x": x, "cache": cache, "count": torch.tensor(5)}


def check_two_steps(imported, inputs):
    feeds = {name: tensor.numpy().copy() for name, tensor in inputs.items()}
    with relay_like.build(*imported).load(threads=1) as model:
        names = [spec.name for spec in model.outputs]
        assert names == ["output_0", "cache_updated", "count_updated"]
        for _ in range(2):
            result, feeds["cache"], feeds["count"] = model.run(feeds)
            expected = DecoderStep()(**inputs), inputs["cache"], inputs["count"]
            assert_close([result, feeds["cache"], feeds["count"]], [x.numpy() for x in expected])


def test_mutations_through_views_are_returned_and_examples_are_unchanged():
    inputs = create_inputs(2)
    imported = from_pytorch(DecoderStep().eval(), inputs)
    torch.testing.assert_close(inputs, create_inputs(2))
    check_two_steps(imported, inputs)


@pytest.mark.parametrize("is_functionalized", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_saved_program_returns_mutated_inputs(tmp_path, is_functionalized, is_dynamic):
    rows = {0: torch.export.Dim.DYNAMIC} if is_dynamic else None
    examples = tuple(create_inputs(4).values())
    program = torch.export.export(DecoderStep(), examples, dynamic_shapes=(rows, rows, None))
    path = tmp_path / "m.pt2"
    torch.export.save(program.run_decompositions() if is_functionalized else program, path)
    shape = {"x": (4, 3), "cache": (4, 3)} if is_dynamic else None
    check_two_steps(from_pytorch(path, shape=shape), create_inputs(4))


def test_mutated_output_names_do_not_collide_with_inputs():
    class Swap(torch.nn.Module):
        def forward(self, x, x_updated):
            previous = x.clone()
            x.copy_(x_updated)
            x_updated.copy_(previous)

    mod, params = from_pytorch(Swap().eval(), (torch.zeros(2), torch.zeros(2)))
    assert mod.main.output_names == ("x_updated_", "x_updated_updated")
    feeds = {"x": np.float32([1, 2]), "x_updated": np.float32([3, 4])}
    assert_close(relay_like.evaluate(mod, params, feeds), [feeds["x_updated"], feeds["x"]])


def test_repeated_example_tensor_creates_distinct_inputs():
    def update_first(caches):
        return caches[0].mul_(2) + caches[1]

    mod, params = from_pytorch(Function(update_first), ([torch.zeros(2)] * 2,))
    assert mod.main.output_names == ("output_0", "x_0_updated")
    results = relay_like.evaluate(
        mod, params, {"x_0": np.float32([1, 2]), "x_1": np.float32([5, 7])}
    )
    assert_close(results, [np.float32([7, 11]), np.float32([2, 4])])


def test_operators_with_effect_tokens_are_listed_as_unsupported():
    def invert(x):
        torch.ops.aten._print("inverting")
        return torch.linalg.inv(x), torch.linalg.cholesky(x)

    message = get_import_error(Function(invert), (torch.eye(2),))
    assert message.startswith("the model uses unsupported operators")
    for name in ("linalg_inv_ex", "linalg_cholesky_ex", "_print"):
        assert f"aten.{name}.default: 1 node" in message
