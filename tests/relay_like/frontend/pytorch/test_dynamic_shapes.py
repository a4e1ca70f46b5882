"""Ranges for `from_pytorch`, and the guards that torch records while tracing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim as TorchDim

import relay_like
from loopwright_runtime import UserError
from relay_like import Dim
from tir import sizes


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def import_function(function, size, dim):
    return relay_like.from_pytorch(Function(function), torch.ones(size), dynamic_shapes=[[dim]])


def get_ranges(mod, index=0):
    """Return (min, typical, max) for each axis of an input."""
    shape = mod.main.params[index].shape
    return [(sizes.get_min(n), sizes.get_typical(n), sizes.get_max(n)) for n in shape]


def assert_matches_eager(imported, module, *shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    feeds = {name: x.numpy() for name, x in zip("xy", inputs, strict=False)}
    (actual,) = relay_like.evaluate(*imported, feeds)
    np.testing.assert_allclose(actual, module(*inputs).detach(), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("dim", "expected"),
    [
        (TorchDim("n", max=9), (0, 1, 9)),
        (TorchDim("n", min=1, max=9), (1, 1, 9)),
        (TorchDim.AUTO(max=9), (1, 1, 9)),
        (TorchDim.DYNAMIC(min=0, max=9), (0, 1, 9)),
        (2 * TorchDim("n", max=4) + 1, (1, 1, 9)),
        (Dim(0, 9), (0, 1, 9)),
        (Dim(0, 9, typical=7), (0, 7, 9)),
    ],
    ids=str,
)
def test_each_notation_gives_its_range(dim, expected):
    imported = import_function(torch.sigmoid, 1, dim)
    assert get_ranges(imported[0]) == [expected]
    for size in expected:
        assert_matches_eager(imported, torch.sigmoid, size)


def test_derived_and_automatic_dimensions_tie_inputs():
    def function(x, y):
        return x[1:] + y

    length, auto = TorchDim("length", min=1, max=20), TorchDim.AUTO(max=30)
    for shapes in (([length + 1], [length]), ([auto], [auto])):
        examples = torch.ones(5), torch.ones(4)
        imported = relay_like.from_pytorch(Function(function), examples, dynamic_shapes=shapes)
        assert_matches_eager(imported, function, 21, 20)
        with pytest.raises(UserError, match=r"input '[xy]'"):
            assert_matches_eager(imported, function, 7, 7)


def test_size_one_stays_in_range_if_indexing_relates_two_dimensions():
    def function(x, y):
        return x + y[torch.arange(x.shape[0])]

    shapes, examples = [[TorchDim.AUTO(max=8)]] * 2, (torch.ones(3), torch.ones(3))
    imported = relay_like.from_pytorch(Function(function), examples, dynamic_shapes=shapes)
    for size in (1, 8):
        assert_matches_eager(imported, function, size, size)


@pytest.mark.parametrize("is_inferred", [False, True])
def test_mask_length_is_the_sum_of_other_lengths(is_inferred):
    def function(mask, x):
        total = x.shape[0] + x.shape[1]
        torch._check(total <= mask.shape[0])
        return mask[:total] + x.sum()

    past, length = Dim(0, 8), Dim(1, 4)
    shapes = [[Dim(1, 12) if is_inferred else past + length], [past, length]]
    examples = torch.ones(5), torch.ones(3, 2)
    imported = relay_like.from_pytorch(Function(function), examples, dynamic_shapes=shapes)
    for shape in ((0, 1), (8, 4)):
        assert_matches_eager(imported, function, sum(shape), shape)


def test_divisibility_guard_restricts_input_to_multiples():
    def function(x):
        return x.reshape(-1, 4).sum(1)

    imported = import_function(function, 12, Dim(1, 30))
    assert get_ranges(imported[0]) == [(4, 12, 28)]
    assert_matches_eager(imported, function, 4)
    with pytest.raises(UserError, match="input 'x' has size 10"):
        relay_like.evaluate(*imported, {"x": np.ones(10, np.float32)})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if x.shape[0] < 9 else x, r"requires n <.*narrow the range to 1\.\.8"),
        (lambda x: x + 1 if x.shape[0] == 1 else x, r"x \[1\], the model computes.* 2\.\.20"),
        (lambda x: x + 1 if x.shape[0] > 1 else x, r"x \[1\], the model computes"),
        (lambda x: x + 1 if x.shape[0] == 7 else x, r"x \[7\], the model computes"),
        (lambda x: x + 1 if x.shape[0] % 3 == 0 else x, r"x \[3\], the model computes"),
        (lambda x: x.squeeze(), "squeeze.*depends on whether n is 1"),
        (lambda x: x[::2].squeeze(), r"whether \(n \+ 1\) // 2 is 1"),
        (lambda x: x * len(x), "fixes its size at 4"),
    ],
)
def test_range_that_trace_does_not_cover_is_rejected(function, message):
    with pytest.raises(UserError, match=message):
        import_function(function, 4, Dim(1, 20, name="n"))


def test_unspecified_bounds_follow_the_guards():
    def function(x):
        return x + 1 if 1 < x.shape[0] <= 50 else x

    assert get_ranges(import_function(function, 4, TorchDim("n"))[0]) == [(2, 4, 50)]


def test_size_that_depends_on_float_rounding_is_rejected():
    def function(x):
        return nn.functional.interpolate(x[None, None], scale_factor=0.7)

    assert int(90 * 0.7) == 62
    assert_matches_eager(import_function(function, 10, Dim(2, 89)), function, 80)
    with pytest.raises(UserError, match="floating-point rounding"):
        import_function(function, 10, Dim(2, 90))


@pytest.mark.parametrize(
    ("dim", "message"),
    [
        (TorchDim("n"), r"axis 0 of input 'x' is dynamic but has no maximum.*max=512"),
        (TorchDim.AUTO, "has no maximum"),
        (Dim(5, 9), r"size 4 in example_inputs, expected .* in 5\.\.9"),
        ("n", "expected None, an int"),
        (5, "has the size 4, but dynamic_shapes gives 5"),
    ],
    ids=str,
)
def test_invalid_dimension_is_rejected(dim, message):
    with pytest.raises(UserError, match=message):
        import_function(torch.relu, 4, dim)


@pytest.mark.parametrize("as_assertions", [False, True], ids=["guards", "assertions"])
def test_saved_program_keeps_its_guards(tmp_path, as_assertions):
    def function(x, y):
        torch._check(x.shape[1] % 3 == 0)
        return x.sum(1) + y

    batch, path = TorchDim("batch", min=1, max=8), tmp_path / "model.pt2"
    program = torch.export.export(
        Function(function),
        (torch.ones(2, 6), torch.ones(2)),
        dynamic_shapes=({0: batch, 1: TorchDim.DYNAMIC}, {0: batch}),
        prefer_deferred_runtime_asserts_over_guards=as_assertions,
    )
    torch.export.save(program, path)
    with pytest.raises(UserError, match=r"axis 1 of input 'x' .* shape=\{'x': \("):
        relay_like.from_pytorch(path)
    with pytest.raises(UserError, match="exported for sizes from 2"):
        relay_like.from_pytorch(path, shape={"x": (2, Dim(1, 9))})
    symbol = str(next(iter(program.graph.nodes)).meta["val"].shape[1])
    imported = relay_like.from_pytorch(path, dims={symbol: Dim(2, 20)})
    assert get_ranges(imported[0]) == [(1, 2, 8), (3, 6, 18)]
    assert_matches_eager(imported, function, (1, 18), 1)
    imported = relay_like.from_pytorch(path, shape={"x": (5, Dim(3, 9))})
    assert get_ranges(imported[0], 1) == [(5, 5, 5)]
    assert_matches_eager(imported, function, (5, 9), 5)


def test_transformer_library_serves_every_length():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = Function(layer)
    shapes = {"x": {0: TorchDim("batch", min=1, max=4), 1: TorchDim("length", min=1, max=40)}}
    imported = relay_like.from_pytorch(module, torch.randn(1, 9, 8), dynamic_shapes=shapes)
    model = relay_like.build(*imported, threads=1).load(1)
    for shape in [(1, 1, 8), (4, 40, 8), (3, 17, 8)]:
        x = torch.randn(shape)
        np.testing.assert_allclose(model.run({"x": x.numpy()})[0], module(x).detach(), 1e-4, 1e-5)


@pytest.mark.parametrize("total", [Dim(1, 13), TorchDim.AUTO])
def test_mask_length_is_derived_from_the_other_lengths(total):
    class MaskedConcat(nn.Module):
        def forward(self, mask, past, x):
            return torch.cat([past, x]) + mask

    module, examples = MaskedConcat().eval(), (torch.ones(7), torch.ones(4), torch.ones(3))
    dynamic_shapes = [[total], [Dim(0, 8, name="past")], [Dim(1, 5, name="length")]]
    mod, params = relay_like.from_pytorch(module, examples, dynamic_shapes=dynamic_shapes)
    assert str(mod.main.params[0].shape) == "(length + past,)"
    for past, length in ((0, 1), (3, 1), (8, 5)):
        inputs = {"mask": past + length, "past": past, "x": length}
        tensors = {name: torch.randn(size) for name, size in inputs.items()}
        (actual,) = relay_like.evaluate(mod, params, {k: x.numpy() for k, x in tensors.items()})
        np.testing.assert_array_equal(actual, module(**tensors), strict=True)


def test_variadic_keyword_inputs_take_ranges():
    class Sum(nn.Module):
        def forward(self, x, **others):
            return x + others["y"]

    examples, dim = {"y": torch.ones(3), "x": torch.ones(3)}, Dim(1, 9)
    imported = relay_like.from_pytorch(
        Sum().eval(), examples, dynamic_shapes={"x": [dim], "y": [dim]}
    )
    assert_matches_eager(imported, torch.add, 7, 7)
