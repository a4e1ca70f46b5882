"""Validate a caller's arrays against an entry point, and convert them for the kernels."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from loopwright_runtime.description import TensorSpec
from loopwright_runtime.errors import UserError, suggest_names
from loopwright_runtime.memory import Allocator, Shape
from loopwright_runtime.memory import Array as Array

_MAX_LISTED_ITEMS = 12


class Signature:
    """The inputs and outputs of an entry point. Its methods run on every inference call."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.inputs = tuple(TensorSpec(**spec) for spec in entry["inputs"])
        self.outputs = tuple(TensorSpec(**spec) for spec in entry["outputs"])
        self._names = {spec.name for spec in self.inputs}
        self._inputs = [(spec, np.dtype(spec.dtype), spec.is_dynamic) for spec in self.inputs]
        self._outputs = [(spec, np.dtype(spec.dtype)) for spec in self.outputs]
        self.states = tuple(TensorSpec(**spec) for spec in entry.get("states", ()))
        # The outputs for whose shapes the input shapes give only an upper bound.
        self.bounded_outputs: tuple[int, ...] = tuple(entry.get("bounded_outputs", ()))
        self.is_dynamic = any(spec.is_dynamic for spec in (*self.inputs, *self.outputs))
        max_sizes = entry.get("max_output_sizes", [None] * len(self.outputs))
        self.allocators = [Allocator(*pair) for pair in zip(self.outputs, max_sizes, strict=True)]

    def prepare_inputs(self, feeds: Mapping[str, Any]) -> list[Array]:
        """Return the arrays of `feeds` in input order, copied only if kernels cannot read them.

        Only the rank of a dynamic input is checked here: the library validates its sizes.
        """
        if (type(feeds) is not dict and not isinstance(feeds, Mapping)) or (
            feeds.keys() != self._names
        ):
            raise self._make_input_name_error(feeds)
        arrays = []
        for spec, dtype, is_dynamic in self._inputs:
            array = feeds[spec.name]
            if (
                type(array) is not np.ndarray
                or array.dtype != dtype
                or (array.ndim != len(spec.shape) if is_dynamic else array.shape != spec.shape)
            ):
                array = _convert_array(array, spec, "input")
            arrays.append(array if _is_dense(array) else array.copy())
        return arrays

    def allocate_outputs(self, shapes: Sequence[Shape]) -> list[Array]:
        """Allocate an array for each output, with the corresponding shape in `shapes`.

        Each of `bounded_outputs` gets a buffer of bytes instead, for `trim_outputs`.
        """
        if self.bounded_outputs:
            return list(map(self._allocate_output, range(len(shapes)), shapes))
        return list(map(Allocator.allocate_array, self.allocators, shapes))

    def trim_outputs(self, outputs: list[Array], shapes: Sequence[Shape]) -> None:
        """Replace the buffer of each of `bounded_outputs` with an array of its actual shape."""
        for index in self.bounded_outputs:
            outputs[index] = self.allocators[index].copy_from_buffer(outputs[index], shapes[index])

    def prepare_states(self, arrays: Mapping[str, Any]) -> list[Array | None]:
        """Return the dense array that `arrays` has for each state, or None."""
        names = [spec.name for spec in self.states]
        expected = f"The model has {_format_list(self.states) or 'no state'}"
        if not isinstance(arrays, Mapping):
            raise UserError(
                f"the state must be a dict from name to array, not {type(arrays).__name__}. "
                f"{expected}"
            )
        for name in arrays:
            if name not in names:
                raise UserError(f"unknown state {name!r}: {suggest_names(name, names) or expected}")
        return [
            np.require(_convert_array(arrays[spec.name], spec, "state"), requirements=("C", "A"))
            if spec.name in arrays
            else None
            for spec in self.states
        ]

    def prepare_outputs(
        self, out: Sequence[Array], inputs: Sequence[Array], shapes: Sequence[Shape]
    ) -> list[Array]:
        """Validate `out`, and replace each array that is not dense or aliases one of `inputs`."""
        if not isinstance(out, list | tuple) or len(out) != len(self.outputs):
            raise UserError(
                f"out must be a list with an array for each of {_format_list(self.outputs)}"
            )
        for array, (spec, dtype), shape in zip(out, self._outputs, shapes, strict=True):
            if not isinstance(array, np.ndarray):
                actual = f"a {type(array).__name__}"
            elif array.dtype != dtype or array.shape != shape:
                actual = f"{array.dtype}{list(array.shape)}"
            elif not array.flags.writeable:
                actual = "read-only"
            else:
                continue
            expected = TensorSpec(spec.name, shape, spec.dtype)
            raise UserError(f"out requires a writable numpy array for {expected}, but got {actual}")
        replaced = self._find_aliased_outputs(out, inputs).union(self.bounded_outputs)
        return [
            array
            if _is_dense(array) and index not in replaced
            else self._allocate_output(index, shapes[index])
            for index, array in enumerate(out)
        ]

    def _allocate_output(self, index: int, shape: Shape) -> Array:
        if index in self.bounded_outputs:
            return self.allocators[index].reserve_buffer(shape)
        return self.allocators[index].allocate_array(shape)

    def _find_aliased_outputs(self, out: Sequence[Array], inputs: Sequence[Array]) -> set[int]:
        """Return the indices of the arrays in `out` that overlap `inputs`.

        Raise `UserError` if two outputs overlap, since both cannot hold their results.
        """
        arrays = [*out, *inputs]
        spans = sorted((*byte_bounds(a), index) for index, a in enumerate(arrays) if a.size)
        aliased = set()
        active: list[tuple[int, int]] = []
        for start, end, index in spans:
            active = [(stop, other) for stop, other in active if stop > start]
            for _, other in active:
                first, second = sorted((index, other))
                if first < len(out) <= second:
                    aliased.add(first)
                elif second < len(out) and np.shares_memory(out[first], out[second]):
                    raise UserError(
                        f"the out arrays for {self.outputs[first].name!r} and "
                        f"{self.outputs[second].name!r} overlap: use separate buffers"
                    )
            active.append((end, index))
        return aliased

    def _make_input_name_error(self, feeds: object) -> UserError:
        expected = f"The model takes {_format_list(self.inputs) or 'no inputs'}"
        if not isinstance(feeds, Mapping):
            return UserError(
                f"the inputs must be a dict from name to array, "
                f"not {type(feeds).__name__}. {expected}"
            )
        invalid_names = {
            "missing": [repr(spec.name) for spec in self.inputs if spec.name not in feeds],
            "unknown": [repr(name) for name in feeds if name not in self._names],
        }
        problems = "; ".join(
            f"{kind} input {_format_list(names)}" for kind, names in invalid_names.items() if names
        )
        return UserError(f"{problems}. {expected}")


def _is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def _convert_array(value: object, spec: TensorSpec, role: str) -> Array:
    """Convert the array-like `value` for `spec`. Only Python numbers may change dtype."""
    dtype = np.dtype(spec.dtype)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{role} {spec.name!r} cannot be read as an array: {error}") from None
    if array.dtype.newbyteorder("=") != dtype and not _is_representable(value, array, dtype):
        numeric = array.dtype.kind in "biuf" or "float" in array.dtype.name
        raise UserError(
            f"{role} {spec.name!r} must be {dtype}, but got "
            + (
                f'{array.dtype}: convert the array with .astype("{dtype}")'
                if numeric
                else f"{type(value).__name__} of {array.dtype}: pass a numpy array of numbers"
            )
        )
    if spec.is_dynamic and array.ndim != len(spec.shape):
        raise UserError(
            f"{role} {spec} must have {len(spec.shape)} axes, but has the shape {array.shape}"
        )
    if not spec.is_dynamic and array.shape != spec.shape:
        raise UserError(
            f"{role} {spec.name!r} must have the shape {spec.shape}, but has {array.shape}: pass "
            f"the expected shape, or recompile the model for {array.shape}"
        )
    return array.astype(dtype, copy=False)


def _is_representable(value: object, array: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether `value` consists of Python numbers that `dtype` can represent."""
    if type(value) not in (int, float, list, tuple) or array.dtype.kind not in "iuf":
        return False
    if "float" in dtype.name or not array.size:
        return True
    return array.dtype.kind != "f" and bool((array.astype(dtype) == array).all())


def _format_list(items: Iterable[object]) -> str:
    texts = [str(item) for item in islice(items, _MAX_LISTED_ITEMS + 1)]
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + (
        " and more" if len(texts) > _MAX_LISTED_ITEMS else ""
    )
