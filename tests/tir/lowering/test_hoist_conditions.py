"""A condition leaves the loops that it does not depend on, and no others."""

from tir.ir import index, scalar
from tir.loop_ir.stmt import Buffer, For, If, Store, iterate_statements
from tir.lowering.transforms.hoist_conditions import hoist_conditions

BUFFER = Buffer("y", "int32", 16, "output")
ROW, COLUMN = index.make_variable("row", 4), index.make_variable("column", 4)
BODY = (Store(BUFFER, ROW * 4 + COLUMN, scalar.const(1, "int32")),)


def make_loop(variable, body):
    return (For(variable, index.const(4), "serial", body),)


def list_types(block):
    return list(map(type, iterate_statements(block)))


def test_condition_stops_at_the_loop_that_it_depends_on():
    nest = make_loop(ROW, make_loop(COLUMN, (If(ROW < 3, BODY),)))
    assert list_types(hoist_conditions(nest)) == [For, If, For, Store]


def test_condition_that_reads_memory_stays():
    nest = make_loop(COLUMN, (If(BUFFER.make_load(index.const(0)) < 1, BODY),))
    assert list_types(hoist_conditions(nest)) == [For, If, Store]
