"""The kinds and typed accessors of expression nodes."""

import pickle

import pytest

import tir
from tir import Op
from tir.ir import index
from tir.ir.stage import get_pad_value, get_tensor

X = tir.placeholder("x", (8,))
K = tir.axis("k", 8)
ROW = index.make_variable("row", 3)


def test_operation_name_and_enum_member_build_the_same_node():
    by_name = tir.apply("abs", X[K])
    assert by_name.op is Op.ABS
    assert by_name is tir.apply(Op.ABS, X[K])
    assert pickle.loads(pickle.dumps(K % 3)).op is Op.MOD


def test_accessors_return_constructor_arguments():
    linear = ROW * 8 + K + 5
    assert (linear.coefficients, linear.constant_term) == ((8, 1), 5)
    assert (ROW.name, K.name, K.extent, (K // 3).divisor) == ("row", "k", 8, 3)
    assert tir.reduce("max", X[K], K).combiner is Op.MAX
    read = X.padded(2)[K + 1]
    assert (get_tensor(read), get_pad_value(read).value, get_pad_value(X[K])) == (X, 2, None)


@pytest.mark.parametrize("accessor", ["value", "name", "extent", "divisor", "combiner"])
def test_accessor_rejects_node_of_other_kind(accessor):
    with pytest.raises(AssertionError):
        getattr(X[K], accessor)
