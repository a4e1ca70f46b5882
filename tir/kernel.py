"""Compile a schedule into a library that is callable with numpy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from loopwright_runtime import Model, UserError
from tir.analysis.specialization import substitute_sizes
from tir.compiler import compile
from tir.ir import dtypes, sizes
from tir.ir.index import compute_dense_strides
from tir.ir.layout import Layout
from tir.ir.sizes import Bindings, Size, Symbol
from tir.ir.stage import Placeholder, Tensor
from tir.linker.library import Library
from tir.linker.program import (
    Address,
    Call,
    EntryPoint,
    TensorType,
    check_symbols_determined,
    find_symbol_sources,
)
from tir.scheduling.schedule import Schedule
from tir.target import CACHE_LINE, Target


@dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled schedule. A call takes an array per non-constant input and returns the outputs."""

    schedule: Schedule
    library: Library
    threads: int | None
    # A span's shape does not determine its view's, so if a strided tensor is dynamic, the model has
    # one more input and output for each symbol: an empty tensor of shape (0, value).
    size_tensors: Mapping[Symbol, str] = field(default_factory=dict)

    @cached_property
    def model(self) -> Model:
        return self.library.load(self.threads)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.unpack_outputs(self.model.run(self.make_feeds(*arrays)))

    def unpack_outputs(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return strided views of `results`, the memory spans that `model.run` returns."""
        outputs = self.schedule.outputs
        values = (array.shape[1] for array in results[len(outputs) :])
        bindings = dict(zip(self.size_tensors, values, strict=True))
        return [
            _make_strided_view(tensor, span, bindings)
            for tensor, span in zip(outputs, results[: len(outputs)], strict=True)
        ]

    def make_feeds(self, *arrays: np.ndarray) -> dict[str, np.ndarray]:
        """Return the feeds for `model.run` and `model.time`, copying strided `arrays` to spans."""
        runtime_inputs = [tensor for tensor in self.schedule.inputs if not tensor.constant]
        if len(arrays) != len(runtime_inputs):
            raise UserError(
                f"the kernel takes {len(runtime_inputs)} inputs {runtime_inputs}, "
                f"but got {len(arrays)} arrays"
            )
        inputs = [
            (self.schedule.names[tensor], tensor, _check_array(tensor, array))
            for tensor, array in zip(runtime_inputs, arrays, strict=True)
        ]
        bindings = sizes.bind_symbols(
            (name, tensor.shape, array.shape) for name, tensor, array in inputs if self.size_tensors
        )
        return {name: _copy_to_span(tensor, array, bindings) for name, tensor, array in inputs} | {
            name: np.empty((0, bindings[symbol]), np.uint8)
            for symbol, name in self.size_tensors.items()
        }


def build(
    schedule: Schedule,
    target: Target | str = "llvm",
    constants: Mapping[Placeholder, np.ndarray] | None = None,
    threads: int | None = None,
) -> Kernel:
    """Compile and link `schedule` for `target`.

    `constants` maps each constant input to its value, which is packed during the build. If shapes
    contain `Dim`s, the kernel takes arrays of any sizes in range.
    """
    compiled = compile(schedule, target)
    values = [
        _prepare_constant(t, constants or {}) if t.constant else None for t in schedule.inputs
    ]
    packed = [np.zeros(buffer.bytes, np.uint8) for buffer in compiled.packed]
    views = [
        None if v is None else _make_strided_view(t, v, {})
        for t, v in zip(schedule.inputs, values, strict=True)
    ]
    compiled.run_pack(views, packed)

    weights = bytearray()

    def append_weights(array: np.ndarray, base_offset: Size = 0) -> Address:
        address = Address("weights", 0, len(weights) + base_offset)
        weights.extend(array.tobytes() + bytes(-array.nbytes % CACHE_LINE))
        return address

    specs: dict[str, list[TensorType]] = {"input": [], "output": []}
    addresses = []
    for argument_index, tensor in enumerate((*schedule.inputs, *schedule.outputs)):
        base_offset = _compute_base_offset(tensor) * dtypes.get_itemsize(tensor.dtype)
        if argument_index < len(values) and (value := values[argument_index]) is not None:
            addresses.append(
                append_weights(value, base_offset)
                if argument_index in compiled.run_inputs
                else Address("weights")
            )
        else:
            role_specs = specs["input" if argument_index < len(values) else "output"]
            addresses.append(
                Address(
                    "input" if argument_index < len(values) else "output",
                    len(role_specs),
                    base_offset,
                )
            )
            role_specs.append(
                TensorType(schedule.names[tensor], _get_span_shape(tensor), tensor.dtype)
            )
    size_tensors = _name_size_tensors(schedule, compiled.symbols)
    for role_specs in specs.values():
        role_specs += [TensorType(name, (0, x.size), "uint8") for x, name in size_tensors.items()]
    addresses += map(append_weights, packed)
    addresses += [Address("size", offset=symbol.size) for symbol in compiled.symbols]
    call = Call(compiled.run.symbol, tuple(addresses))
    entry = EntryPoint("main", specs["input"], specs["output"], [call])
    library = Library(Target.parse(target), [compiled.run], [entry], weights)
    return Kernel(schedule, library, threads, size_tensors)


def _name_size_tensors(schedule: Schedule, kernel_symbols: Sequence[Symbol]) -> dict[Symbol, str]:
    """Map each symbol to the name of the auxiliary tensor that passes its value.

    The result is empty unless `schedule` has a strided tensor with run-time sizes.
    """
    tensors = (*schedule.inputs, *schedule.outputs)
    if all(_is_dense(x) or sizes.is_static((*x.shape, *x.strides)) for x in tensors):
        return {}
    sources = find_symbol_sources(
        [TensorType(schedule.names[x], x.shape, x.dtype) for x in schedule.inputs]
    )
    used = sizes.find_symbols(size for x in tensors for size in (*x.shape, *x.strides))
    check_symbols_determined((*used, *kernel_symbols), sources)
    return {
        symbol: f"{schedule.names[schedule.inputs[source.input_index]]}.shape[{source.axis}]"
        for symbol, source in sources.items()
    }


def _prepare_constant(
    tensor: Placeholder, constants: Mapping[Placeholder, np.ndarray]
) -> np.ndarray:
    if tensor not in constants:
        raise UserError(f"{tensor!r} is constant: pass its value in constants={{...}}")
    if tensor.finite and not np.isfinite(constants[tensor]).all():
        raise UserError(f"{tensor!r} is declared finite, but its value contains NaN or inf")
    span = _copy_to_span(tensor, tensor.check_array(constants[tensor]), {})
    return np.array(span, order="C", copy=None)


def _is_dense(tensor: Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.strides, compute_dense_strides(tensor.shape), strict=True)
    return not tensor.size or all(size == 1 or stride == dense for size, stride, dense in pairs)


def _compute_base_offset(tensor: Tensor) -> Size:
    """Return the index of `tensor`'s first element in its span: 0 without negative strides."""
    return 0 if _is_dense(tensor) else -Layout(tensor.shape, tensor.strides).bounds[0]


def _get_span_shape(tensor: Tensor) -> tuple[Size, ...]:
    if _is_dense(tensor):
        return tensor.shape
    start, stop = Layout(tensor.shape, tensor.strides).bounds
    return (sizes.maximum(stop - start, 0) * sizes.minimum(tensor.size, 1),)


def _evaluate_sizes(values: Sequence[Size], bindings: Bindings) -> tuple[int, ...]:
    return sizes.to_static_shape(substitute_sizes(tuple(values), bindings), "an array's layout")


def _make_strided_view(tensor: Tensor, span: np.ndarray, bindings: Bindings) -> np.ndarray:
    if _is_dense(tensor):
        return span
    layout = Layout(tensor.shape, tensor.strides, _compute_base_offset(tensor))
    return substitute_sizes(layout, bindings).make_array_view(span)


def _check_array(tensor: Tensor, value: np.ndarray) -> np.ndarray:
    """Return `value` as an array for `tensor`. The sizes of dynamic axes are checked later."""
    array = np.asarray(value)
    if sizes.is_static(tensor.shape) or array.ndim != len(tensor.shape):
        return tensor.check_array(array)
    pairs = zip(tensor.shape, array.shape, strict=True)
    shape = tuple(size if isinstance(size, int) else actual for size, actual in pairs)
    if array.shape == shape and array.dtype == tensor.dtype:
        return array
    return tensor.check_array(array)


def _copy_to_span(tensor: Tensor, array: np.ndarray, bindings: Bindings) -> np.ndarray:
    if _is_dense(tensor):
        return array
    span = np.zeros(_evaluate_sizes(_get_span_shape(tensor), bindings), tensor.dtype)
    _make_strided_view(tensor, span, bindings)[...] = array
    return span
