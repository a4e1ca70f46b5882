"""The state that random operators share: a seed and a run counter."""

from dataclasses import replace

from loopwright_runtime import RANDOM_STATE
from relay_like.ir.expr import Expr, Module, State, const, list_nodes, var
from relay_like.ops.elementwise import add, multiply
from relay_like.ops.generators import size_tensor
from tir import Size

_VARIABLE = var(RANDOM_STATE, (2,), "uint64")
# Odd, so that multiplication permutes the seeds: a 64-bit LCG multiplier, and 2**64 / phi.
_SEED_MULTIPLIER, _INDEX_MULTIPLIER = 6364136223846793005, 0x9E3779B97F4A7C15


def random_state() -> Expr:
    """Return the uint64 pair (seed, counter), which differs in each run and each loop iteration."""
    return _VARIABLE


def derive_random_state(state: Expr, index: Size) -> Expr:
    """Return the random state of iteration `index` of a loop, given the enclosing `state`."""
    offset = multiply(size_tensor(index + 1, "uint64"), const([_INDEX_MULTIPLIER, 0], "uint64"))
    return add(multiply(state, const([_SEED_MULTIPLIER, 1], "uint64")), offset)


def attach_random_state(mod: Module) -> Module:
    """Return `mod` with the random state among its states, if it uses that as a free variable."""
    main = mod.main
    if _VARIABLE in main.variables or _VARIABLE not in list_nodes(main.roots):
        return mod
    state = State(_VARIABLE, add(_VARIABLE, const([0, 1], "uint64")))
    return Module(replace(main, states=(*main.states, state)))
