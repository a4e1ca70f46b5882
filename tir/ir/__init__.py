"""Expressions, run-time sizes, stages and their printer."""

from tir.ir.expr import operator_hooks
from tir.ir.index import floordiv, mod
from tir.ir.printer import format_expression
from tir.ir.scalar import apply

operator_hooks.apply = apply
operator_hooks.floordiv = floordiv
operator_hooks.mod = mod
operator_hooks.format_expression = format_expression
