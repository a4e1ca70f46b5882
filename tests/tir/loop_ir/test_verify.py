"""The verifier rejects each kind of invalid loop IR."""

import pytest

import tir
from tir.ir import index
from tir.ir.expr import make_node
from tir.ir.kinds import Op
from tir.loop_ir.stmt import Allocate, Buffer, For, Function, If, Store
from tir.loop_ir.verify import InvalidIR, verify_function

INPUT, OUTPUT, LOCAL = (Buffer(kind, "float32", 4, kind) for kind in ("input", "output", "local"))
X, Y = index.make_variable("x", 4), index.make_variable("y", 4)
ZERO, FOUR, ONE = index.const(0), index.const(4), tir.const(1, "float32")


@pytest.mark.parametrize(
    ("stmt", "message"),
    [
        (Store(INPUT, ZERO, ONE), "store to an input"),
        (Store(OUTPUT, ZERO, tir.const(1, "int32")), "store has .* dtypes .*int32"),
        (Store(OUTPUT, X, ONE), "unbound variable"),
        (Store(OUTPUT, ZERO, LOCAL.make_load(ZERO)), "out-of-scope buffer"),
        (Store(OUTPUT, ZERO, make_node(Op.READ, (ZERO,), "float32")), "was not lowered"),
        (Store(OUTPUT, ZERO, make_node(Op.ADD, (ONE, ZERO), "float32")), "different dtypes"),
        (For(X, index.const(5), "serial", ()), "less than the extent"),
        (For(X, FOUR, "serial", (For(X, FOUR, "serial", ()),)), "already bound"),
        (For(X, FOUR, "parallel", (For(Y, FOUR, "parallel", ()),)), "nested parallel"),
        (If(ONE, ()), "condition is not bool"),
        (Allocate((OUTPUT,), ()), "already allocated"),
    ],
)
def test_verifier_rejects_invalid_ir(stmt, message):
    with pytest.raises(InvalidIR, match=message):
        verify_function(Function((INPUT, OUTPUT), (stmt,)))
