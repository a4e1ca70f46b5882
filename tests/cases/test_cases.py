"""Every regression case, compiled for this machine and for the Arm board."""

from pathlib import Path

import pytest

import relay_like
from tests.support.onnx_cases import describe_mismatch, iter_import_attempts, load_directory_cases

CASES = list(load_directory_cases(Path(__file__).parent))


def build_case(case, target):
    model, feeds = next(iter_import_attempts(case, retry=False))
    return relay_like.build(*relay_like.from_onnx(model), target=target), feeds


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_matches_expected_outputs_on_host(case):
    library, feeds = build_case(case, "llvm")
    assert describe_mismatch(library.load(threads=2).run(feeds), case) is None


def test_cases_match_expected_outputs_on_board(board):
    results = board.run_all([build_case(case, board.target) for case in CASES])
    failures = {
        case.name: describe_mismatch(actual, case)
        for case, actual in zip(CASES, results, strict=True)
    }
    assert {name: mismatch for name, mismatch in failures.items() if mismatch} == {}
