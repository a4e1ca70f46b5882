"""Shorthands for the most common operations of `tir.apply` and `tir.reduce`."""

from functools import partial

from tir.ir.kinds import Op
from tir.ir.scalar import apply
from tir.ir.stage import reduce

equal = partial(apply, Op.EQ)
exp = partial(apply, Op.EXP)
fma = partial(apply, Op.FMA)
maximum = partial(apply, Op.MAX)
minimum = partial(apply, Op.MIN)
sum = partial(reduce, Op.ADD)
