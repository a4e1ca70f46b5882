"""PyTorch's recurrent layers, over a dynamic length and batch."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import relay_like
from relay_like import Dim
from tests.support.tolerance import assert_close

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 9, 2, batch_first=True, bidirectional=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 5, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 5, 2, "relu", bias=False),
}


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_eager_at_every_size(name):
    torch.manual_seed(0)
    layer, ranges = LAYERS[name]().eval(), {0: Dim(1, 500), 1: Dim(1, 500)}
    imported = relay_like.from_pytorch(layer, torch.randn(3, 7, 4), dynamic_shapes=[ranges])
    model = relay_like.build(*imported).load(threads=1)
    for shape in [(1, 1, 4), (50, 2, 4), (3, 40, 4)]:
        x = torch.randn(shape)
        expected = [y.detach().numpy() for y in tree_leaves(layer(x))]
        assert_close(model.run({"input": x.numpy()}), expected)
