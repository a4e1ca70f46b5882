"""ONNX models with expected outputs: the regression cases and the onnx package's operator tests."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from tests.support.tolerance import assert_close

Arrays = list[np.ndarray]
Feeds = dict[str, np.ndarray]

NEWEST_RELEASED_OPSET = 29
NOT_STATIC_INFERENCE = {
    "Bernoulli", "ImageDecoder",
    "RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike",
}  # fmt: skip


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: Arrays
    outputs: Arrays
    tolerance: float = 1e-4


def load_directory_cases(root: Path) -> Iterator[Case]:
    """Yield a case for each subdirectory of `root` with a model.onnx and a data.npz."""
    for path in sorted(root.glob("*/model.onnx")):
        data = np.load(path.with_name("data.npz"))
        inputs, outputs = (
            [data[f"{side}_{i}"] for i in range(sum(key.startswith(side) for key in data))]
            for side in ("input", "output")
        )
        yield Case(path.parent.name, onnx.load(path), inputs, outputs)


def is_in_scope(name: str, model: onnx.ModelProto, arrays: list) -> bool:
    """Return whether the case is static inference on tensors of supported dtypes."""
    array_types = (np.ndarray, np.generic)
    return (
        "training" not in name
        and all(opset.version <= NEWEST_RELEASED_OPSET for opset in model.opset_import)
        and all(n.domain == "" and n.op_type not in NOT_STATIC_INFERENCE for n in model.graph.node)
        and all(v.type.HasField("tensor_type") for v in (*model.graph.input, *model.graph.output))
        and all(isinstance(a, array_types) and a.dtype.isbuiltin == 1 for a in arrays)
        and all(a.dtype.kind in "biuf" for a in arrays)
    )


def load_node_cases() -> Iterator[Case]:
    """Yield the onnx package's operator tests that are in scope."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in tests:
        inputs, outputs = (list(map(convert_to_array, side)) for side in test.data_sets[0])
        if is_in_scope(test.name, test.model, inputs + outputs):
            has_float16 = any(a.dtype == np.float16 for a in inputs + outputs)
            yield Case(test.name, test.model, inputs, outputs, 1e-2 if has_float16 else 1e-3)


def convert_to_array(value: object) -> object:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def describe_mismatch(actual: Arrays, case: Case) -> str | None:
    """Describe how `actual` differs from the outputs of `case`, or return None if it does not."""
    try:
        assert_close(actual, case.outputs, case.tolerance)
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


def iter_import_attempts(case: Case, retry: bool) -> Iterator[tuple[onnx.ModelProto, Feeds]]:
    """Yield the model and feeds of `case`, then, if `retry`, variants with constant inputs."""
    constants = {tensor.name for tensor in case.model.graph.initializer}
    names = [value.name for value in case.model.graph.input if value.name not in constants]
    feeds = dict(zip(names, case.inputs, strict=False))
    yield case.model, feeds
    floats = [name for name in names if feeds[name].dtype.kind == "f"]
    for runtime_inputs in (names[:1], floats, []) if retry else ():
        if not runtime_inputs and case.model.graph.node[0].op_type not in (
            "Range",
            "ConstantOfShape",
        ):
            continue  # with no input left, only constant folding would be tested
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for name in set(names) - set(runtime_inputs):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds[name], name))
            model.graph.input.remove(next(v for v in model.graph.input if v.name == name))
        yield model, {name: feeds[name] for name in runtime_inputs}
