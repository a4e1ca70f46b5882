"""Rank a classifier's classes, and read label files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright_runtime import UserError
from loopwright_runtime.arrays import Array
from loopwright_runtime.files import expand_path

MAX_BYTES = 64 << 20
SUM_TOLERANCE = 1e-5  # for the rounding error in a sum of float32 probabilities
CONVERSIONS = ("cast", "copy", "quantize", "dequantize")


def read_labels(path: str) -> list[str]:
    """Read labels from `path`: one per nonblank line, or a JSON list or map from class index."""
    try:
        with open(expand_path(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the labels {path!r}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"label file {path!r} is not UTF-8 text: convert the file to UTF-8")
    if len(text) > MAX_BYTES:
        raise UserError(f"label file {path!r} exceeds {MAX_BYTES >> 20} MB: check the path")
    is_json = path.lower().endswith(".json")
    labels = _parse_json_labels(path, text) if is_json else filter(str.strip, text.split("\n"))
    return [" ".join(label.split()) for label in labels]


def _parse_json_labels(path: str, text: str) -> list[str]:
    try:
        labels = json.loads(text)
        if isinstance(labels, dict):
            table = labels.get("id2label", labels)  # as in a Hugging Face config.json
            labels = [table[str(index)] for index in range(len(table))]
        if not isinstance(labels, list):
            raise ValueError(f"expected a JSON list or object, not {type(labels).__name__}")
        if invalid := [n for n, label in enumerate(labels) if not isinstance(label, str | list)]:
            raise ValueError(f"the label of class {invalid[0]} is not a string")
        return [x if isinstance(x, str) else " ".join(x) for x in labels]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"class {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f'cannot read the labels {path!r} ({cause}): write ["cat", "dog"] or {{"0": "cat"}}'
        ) from None


def find_top_classes(
    outputs: Mapping[str, Array],
    count: int,
    labels: Sequence[str] | None,
    kernels: Sequence[Mapping[str, Any]] = (),
) -> dict[str, Any]:
    """Return the top `count` classes per row of the first output that matches `labels`.

    `kernels` holds the library's kernel descriptions, which identify a final sigmoid or softmax.
    """
    tables = {
        name: rows
        for name, array in outputs.items()
        if (rows := _reshape_to_score_rows(array)) is not None
    }
    if not tables:
        shapes = ", ".join(f"{name!r} is {list(array.shape)}" for name, array in outputs.items())
        raise UserError(f"--top needs an output of scores, as [batch, classes], but {shapes}")
    fitting = [name for name in tables if labels is None or len(labels) == tables[name].shape[1]]
    if labels is not None and not fitting:
        sizes = ", ".join(f"{name!r} has {x.shape[1]} classes" for name, x in tables.items())
        raise UserError(
            f"there are {len(labels)} labels, but {sizes}: list one label per line, in the "
            "model's order, with no heading or extra background class"
        )
    scores = tables[fitting[0]]
    is_activated = _has_final_activation(kernels, list(outputs).index(fitting[0]), len(outputs))
    return {
        "output": fitting[0],
        "rows": [_rank_classes(x, count, labels, is_activated) for x in scores],
    }


def _has_final_activation(
    kernels: Sequence[Mapping[str, Any]], output_index: int, output_count: int
) -> bool:
    """Return whether the output at `output_index` is the result of a sigmoid or softmax."""
    # The variants of a dynamic kernel have equal operators and dependencies, so keep one.
    kernels = list({x.get("kernel", index): x for index, x in enumerate(kernels)}.values())
    activated: set[int] = set()
    for index, kernel in enumerate(kernels):
        operators = [name for name in kernel["operators"] if name not in CONVERSIONS]
        is_converted = not operators and kernel["reads"] and activated.issuperset(kernel["reads"])
        if is_converted or operators[-1:] in (["sigmoid"], ["softmax"]):
            activated.add(index)
    writers = {i for i, kernel in enumerate(kernels) if output_index in kernel.get("outputs", ())}
    if not writers and output_count == 1:
        # Older libraries have no "outputs" key. Kernels with no consumer write the only output.
        writers = set(range(len(kernels))).difference(*(kernel["reads"] for kernel in kernels))
    return bool(writers) and writers <= activated


def _reshape_to_score_rows(array: Array) -> Array | None:
    """Return `array` as [batch, classes], or None if it has no such form.

    Accepts [classes], [batch, classes], and extra axes of size 1, as global pooling produces.
    """
    rows = np.atleast_2d(array)
    if not array.ndim or not array.size or sum(size > 1 for size in rows.shape[1:]) > 1:
        return None
    return rows.reshape(len(rows), -1)


def _compute_probabilities(row: Array, is_activated: bool) -> Array | None:
    """Return the probabilities for `row`, applying a softmax if it holds logits.

    Return None for quantized values or a single logit, whose probability is undefined.
    """
    if "float" not in row.dtype.name:
        return None
    scores = row.astype(np.float64)
    tolerance = max(SUM_TOLERANCE, 2 * float(np.finfo(row.dtype).eps))
    is_distribution = row.size > 1 and abs(scores.sum() - 1) <= tolerance
    if scores.min() >= 0 and scores.max() <= 1 and (is_activated or is_distribution):
        return scores
    with np.errstate(all="ignore"):
        exponentials = np.exp(scores - scores.max())
        return exponentials / exponentials.sum() if row.size > 1 else None


def _rank_classes(
    row: Array, count: int, labels: Sequence[str] | None, is_activated: bool
) -> list[dict[str, Any]]:
    scores, probabilities = row.astype(np.float64), _compute_probabilities(row, is_activated)
    return [
        {
            "class": index,
            "label": None if labels is None else labels[index],
            "score": float(scores[index]),
            "probability": None if probabilities is None else float(probabilities[index]),
        }
        for index in np.argsort(-scores, kind="stable")[:count].tolist()
    ]
