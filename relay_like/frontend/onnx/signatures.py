"""Validation of a node against its converter's signature, for operators without a schema."""

import inspect
from collections.abc import Collection, Sequence
from inspect import Parameter

from loopwright_runtime import UserError
from relay_like.frontend.onnx.converter import Converter, Value, require_tensor


def validate_call(convert: Converter, inputs: Sequence[Value], attributes: Collection[str]) -> None:
    """Raise a `UserError` unless `convert` accepts the node's `inputs` and `attributes`."""
    parameters = inspect.signature(convert).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    positional = [x for x in parameters if x.kind == Parameter.POSITIONAL_OR_KEYWORD]
    if len(inputs) > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
        raise UserError(
            f"the node has {len(inputs)} inputs, but only these are supported: "
            f"{[x.name for x in positional]}"
        )
    for value in inputs:
        if value is not None:
            require_tensor(value)
    supplied = {x.name for x, value in zip(positional, inputs, strict=False) if value is not None}
    if missing := _find_missing(positional, supplied):
        raise UserError(f"the required inputs {missing} are missing; export the model again")
    keywords = [x for x in parameters if x.kind == Parameter.KEYWORD_ONLY and x.name != "outputs"]
    if missing := _find_missing(keywords, attributes):
        raise UserError(f"the required attributes {missing} are missing; export the model again")
    known = sorted(x.name for x in keywords)
    if Parameter.VAR_KEYWORD not in kinds and (unknown := sorted(set(attributes) - set(known))):
        raise UserError(f"the attributes {unknown} are not supported; expected only {known}")


def _find_missing(parameters: Sequence[Parameter], supplied: Collection[str]) -> list[str]:
    return [x.name for x in parameters if x.default is Parameter.empty and x.name not in supplied]
