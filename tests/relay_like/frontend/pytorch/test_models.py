"""Import of PyTorch modules and .pt2 files, and its error messages."""

import numpy as np
import pytest
import torch
from torch import nn

import relay_like
from loopwright_runtime import UserError
from relay_like import from_pytorch
from tests.support.relay_like.onnx_models import make_random_array
from tests.support.tolerance import assert_close

X = torch.from_numpy(make_random_array(2, 3, 4))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.eval()

    def forward(self, a, b, factor=2):
        return {"sum": self.linear(a).flatten(0, 1) * factor, "none": None, "difference": a - b}


def flatten_outputs(value):
    if isinstance(value, torch.Tensor):
        return [value.detach().numpy()]
    items = value.values() if isinstance(value, dict) else value or ()
    return [leaf for item in items for leaf in flatten_outputs(item)]


def assert_matches_eager(imported, module, *inputs):
    mod, params = imported
    names = [param.name for param in mod.main.params if param.name not in params]
    feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    assert_close(relay_like.evaluate(mod, params, feeds), flatten_outputs(module(*inputs)))


def get_import_error(*args, **options):
    with pytest.raises(UserError) as caught:
        from_pytorch(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "make_module",
    [
        lambda: nn.Sequential(nn.Conv1d(3, 5, 3), nn.BatchNorm1d(5), nn.PReLU(), nn.Dropout()),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
        lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(4, 5, 2, bidirectional=True),
        lambda: nn.RNN(4, 5, nonlinearity="relu", bias=False),
    ],
)
def test_imported_module_matches_eager(make_module):
    torch.manual_seed(0)
    module = make_module().eval()
    assert_matches_eager(from_pytorch(module, (X,)), module, X)


def test_inputs_and_weights_keep_their_names_and_weights_are_copied():
    module = Pair()
    mod, params = from_pytorch(module, {"a": X, "b": X, "factor": 2})  # One tensor, two inputs.
    assert [param.name for param in mod.main.params] == ["a", "b", "linear.weight", "linear.bias"]
    assert_matches_eager((mod, params), module, X, X * 3)
    nn.init.zeros_(module.linear.weight)
    assert np.any(params["linear.weight"])


def test_saved_program_imports_with_static_or_dynamic_shapes(tmp_path):
    module, path, larger = Pair(), tmp_path / "m.pt2", torch.cat([X, X * 2])
    torch.export.save(torch.export.export(module, (X, X * 3)), path)
    assert_matches_eager(from_pytorch(path), module, X, X * 3)
    batch = {0: torch.export.Dim("batch")}
    torch.export.save(torch.export.export(module, (X, X * 3), dynamic_shapes=(batch, batch)), path)
    assert "--shape" in get_import_error(path)
    assert "no input 'c'" in get_import_error(path, shape={"c": (1,)})
    assert_matches_eager(
        from_pytorch(str(path), shape=dict.fromkeys("ab", (4, 3, 4))), module, larger, -larger
    )
    assert_matches_eager(from_pytorch(path, (larger, larger)), module, larger, -larger)
    path.write_bytes(path.read_bytes()[:2000])
    assert "corrupt" in get_import_error(path)
    assert "No such file" in get_import_error(tmp_path / "absent.pt2")


def test_training_mode_is_rejected():
    module = nn.Sequential(nn.BatchNorm1d(3))
    assert "the module is in training mode" in get_import_error(module, (X,))
    assert "training mode" in get_import_error(torch.export.export(module, (X,)))
    module.eval()[0].train()
    assert "submodule '0' is in training mode" in get_import_error(module, (X,))


def test_one_error_lists_all_unsupported_operators():
    message = get_import_error(
        Function(lambda x: (x.lgamma(), (-x).lgamma(), x.nonzero().digamma())), (X,)
    )
    assert "aten.lgamma.default: 2 nodes" in message
    assert "aten.digamma.default: 1 node" in message


def test_invalid_arguments_are_rejected():
    assert "example_inputs is required" in get_import_error(Pair())
    assert "takes a torch.nn.Module" in get_import_error(Pair().state_dict(), (X,))
    assert "cannot trace" in get_import_error(Pair(), (X,))
    assert "float8" in get_import_error(Function(torch.clone), X.to(torch.float8_e5m2))


def test_negative_embedding_index_is_out_of_range():
    mod, params = from_pytorch(Function(nn.Embedding(3, 2)), torch.tensor([1]))
    with pytest.raises(UserError, match="out of range"):
        relay_like.evaluate(mod, params, {"x": np.array([-1])})
