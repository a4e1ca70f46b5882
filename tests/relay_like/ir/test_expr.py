import numpy as np
import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Module, const, fold, ops, var
from relay_like.ir.expr import tag_sources
from relay_like.params import bind_params, extract_params

EXPECTED_TEXT = """\
def @main(%"in put\\n": Tensor[(2, 3), float32]) -> Tensor[(3, 2), float32] {
  %0 = max(%"in put\\n", float32(0.0)) /* Tensor[(2, 3), float32] from "/act" */;
  %1 = transpose(%0, perm=(1, 0)) /* Tensor[(3, 2), float32] from turn */;
  %1
}"""


def test_printer_shows_types_attributes_and_sources():
    x = var("in put\n", (2, 3))
    (y,) = tag_sources([ops.relu(x)], ["/act"])
    assert str(Module.of([x], tag_sources([ops.transpose(y)], ["turn"]))) == EXPECTED_TEXT


def test_only_constant_expressions_fold():
    shape = ops.concat([const([2]), ops.multiply(const([3]), 4)], 0)
    assert fold(shape).tolist() == [2, 12]
    assert fold(ops.add(shape, var("x", (2,), "int64"))) is None


def test_extract_and_bind_params_round_trip():
    x, w = var("x", (2,)), const([1.0, 2.0])
    mod, params = extract_params(Module.of([x], ops.add(x, w)), {w: "x"})
    assert [param.name for param in mod.main.params] == ["x", "x_"]
    assert bind_params(mod, params).main.params == (x,)
    assert relay_like.evaluate(mod, params, {"x": np.ones(2, "float32")})[0].tolist() == [2, 3]


def test_verifier_rejects_free_and_duplicate_variables():
    x, duplicate = var("x", (2,)), var("x", (2,))
    with pytest.raises(UserError, match="add the variable to the module's parameters"):
        relay_like.verify(Module.of([x], duplicate))
    with pytest.raises(UserError, match="2 parameters are named 'x'"):
        relay_like.verify(Module.of([x, duplicate], x))
