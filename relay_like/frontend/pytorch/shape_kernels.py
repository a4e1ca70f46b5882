"""Shape inference for recurrent layers during export.

torch infers their results by tracing every time step, which is slow and fixes the length.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake

_RECURRENT_OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _infer_results(
    thread: int,
    decompose: Callable[..., Any],
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    *arguments: Any,
) -> Any:
    if not is_fake(x) or threading.get_ident() != thread:
        return decompose(x, initial, *arguments)
    *_, is_bidirectional, is_batch_first = arguments
    states = [initial] if isinstance(initial, Tensor) else initial
    length, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    y = x.new_empty(length, batch, states[0].shape[2] * (1 + is_bidirectional))
    return y.transpose(0, 1) if is_batch_first else y, *(x.new_empty(h.shape) for h in states)


@contextlib.contextmanager
def infer_recurrent_shapes() -> Iterator[None]:
    """Make this thread's tracing infer the results of recurrent layers from their operands."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    with contextlib.ExitStack() as stack:
        for name in _RECURRENT_OPERATORS:
            operator = getattr(torch.ops.aten, name).input
            stack.callback(operator._dispatch_cache.clear)
            kernel = partial(_infer_results, threading.get_ident(), operator.py_kernels[key])
            stack.enter_context(patch.dict(decomposition_table, {operator: kernel}))
            stack.enter_context(patch.dict(operator.py_kernels, {key: kernel}))
            operator._dispatch_cache.clear()
        yield
