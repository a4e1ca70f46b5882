"""The onnx package's operator tests, compiled and through the reference evaluator.

`python -m benchmarks.check_cases node --only NAME` compiles one case alone.
"""

from dataclasses import replace
from fnmatch import fnmatch
from itertools import batched, islice
from typing import NamedTuple

import pytest

import relay_like
from loopwright_runtime import UserError
from relay_like import Module, var
from relay_like.ir.expr import Function, substitute_nodes
from relay_like.params import bind_params
from relay_like.shapes import find_internal_symbols, substitute_module
from tests.support.onnx_cases import (
    Case,
    Feeds,
    describe_mismatch,
    iter_import_attempts,
    load_node_cases,
)

CASES_PER_LIBRARY = 60  # Linking costs more than compiling a case.
# The rejections that docs/importing.md and docs/operators.md describe: name pattern, message.
DOCUMENTED_REJECTIONS = {
    "test_melweightmatrix": "unsupported operators",
    "test_tfidfvectorizer_*": "unsupported operators",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "overhangs",
}


class ImportedCase(NamedTuple):
    case: Case
    mod: Module
    feeds: Feeds


def import_variants(case):
    """Import `case`, making inputs constant until it has static shapes. Return those accepted.

    Raise the last error if none is.
    """
    variants = []
    for model, feeds in iter_import_attempts(case, retry=True):
        shapes = {name: array.shape for name, array in feeds.items()}
        try:
            mod = bind_params(*relay_like.from_onnx(model, shape=shapes))
        except UserError as error:
            last_error = error
            continue
        variants.append(ImportedCase(case, mod, feeds))
        if not mod.main.size_definitions:
            return variants
    if not variants:
        raise last_error
    return variants[:1]


@pytest.fixture(scope="module")
def import_results():
    """Return the imported cases, and the error message of each rejected case by name."""
    imported_cases, rejections = [], {}
    for case in load_node_cases():
        try:
            imported_cases += import_variants(case)
        except UserError as error:
            rejections[case.name] = str(error)
    assert len(imported_cases) > 1500
    return imported_cases, rejections


def run_compiled(imported_cases):
    """Compile `imported_cases` into one library, run it, and return each case's outputs."""
    inputs, outputs, definitions, merged_feeds = [], [], [], {}
    for case, mod, feeds in imported_cases:
        symbols = {x: replace(x, name=f"{case.name}_{x.name}") for x in find_internal_symbols(mod)}
        mod = substitute_module(mod, {old: new.size for old, new in symbols.items()})
        renamed = {x: var(f"{case.name}/{x.name}", x.shape, x.dtype) for x in mod.main.params}
        inputs += renamed.values()
        main = mod.main.with_roots(substitute_nodes(mod.main.roots, renamed))
        outputs += main.outputs
        definitions += main.size_definitions
        merged_feeds |= {new.name: feeds[old.name] for old, new in renamed.items()}
    names = tuple(f"output_{k}" for k in range(len(outputs)))
    merged = Module(Function(tuple(inputs), tuple(outputs), names, tuple(definitions)))
    try:
        with relay_like.build(merged, threads=2).load(2) as model:
            results = iter(model.run(merged_feeds))
    except Exception as error:
        error.add_note(f"cases: {' '.join(case.name for case, _, _ in imported_cases)}")
        raise
    return [list(islice(results, len(mod.main.outputs))) for _, mod, _ in imported_cases]


def run_evaluator(imported_cases):
    return [relay_like.evaluate(mod, None, feeds) for _, mod, feeds in imported_cases]


@pytest.mark.parametrize("run_cases", [run_evaluator, run_compiled])
def test_imported_cases_produce_expected_outputs(import_results, run_cases):
    imported_cases, _ = import_results
    if run_cases is run_compiled:  # Dynamic kernels compile slowly, so prefer the static variant.
        imported_cases = list(
            {imported.case.name: imported for imported in imported_cases}.values()
        )
    mismatches = {
        case.name: message
        for batch in batched(imported_cases, CASES_PER_LIBRARY, strict=False)
        for (case, _, _), outputs in zip(batch, run_cases(batch), strict=True)
        if (message := describe_mismatch(outputs, case))
    }
    assert mismatches == {}


def test_rejected_cases_match_documentation(import_results):
    _, rejections = import_results
    undocumented = dict(rejections)
    for pattern, expected_message in DOCUMENTED_REJECTIONS.items():
        names = [name for name in rejections if fnmatch(name, pattern)]
        assert names, f"{pattern} is no longer rejected"
        for name in names:
            assert expected_message in undocumented.pop(name), name
    assert undocumented == {}
