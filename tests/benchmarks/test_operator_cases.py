"""The operator benchmark has a case for every supported operator, and detects what it must."""

import numpy as np
import onnx
import pytest

import relay_like
from benchmarks.operators.case import make_case
from benchmarks.operators.cases import CASES
from benchmarks.operators.measurement import (
    Timing,
    build_libraries,
    check_outputs,
    find_violations,
    measure_case,
)
from benchmarks.race import create_onnxruntime_session
from relay_like.frontend.onnx import domains, operators


def test_every_supported_operator_has_a_case():
    supported = {f"{domain}::{name}".lstrip(":") for domain, name in domains.CONVERTERS}
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        schema = operators.find_standard_schema(name, operators.MAX_OPSET)
        if not isinstance(schema, operators.UnsupportedOperator):
            supported.add(name)
    assert sorted(supported ^ {case.operator for case in CASES}) == []
    assert len({case.name for case in CASES}) == len(CASES)


def test_every_case_matches_onnxruntime_in_the_evaluator():
    for case in (case for case in CASES if not case.is_dynamic):
        feeds, peer_model = case.make_feeds("small"), case.make_model("small", for_peer=True)
        expected = create_onnxruntime_session(peer_model.SerializeToString(), 1).run(None, feeds)
        try:
            imported = relay_like.from_onnx(case.make_model("small"))
            check_outputs(case, relay_like.evaluate(*imported, feeds), expected)
        except Exception as error:
            error.add_note(case.name)
            raise


def test_one_dynamic_library_is_measured_at_two_scales(tmp_path):
    (case,) = (case for case in CASES if case.name == "ArgMax rows dynamic")
    build_libraries(case, tmp_path, 1, ["small", "usual"])
    assert len(list(tmp_path.glob("*.so"))) == 1
    assert all(min(measure_case(case, tmp_path, 1, scale)) > 0 for scale in ("small", "usual"))


def test_wrong_results_and_slow_cases_are_reported():
    with pytest.raises(AssertionError):
        check_outputs(make_case("Abs", ""), [np.float32([1, 2])], [np.float32([1, 2.01])])
    assert find_violations({"usual": Timing(1, 1), "tenfold": Timing(15, 10)}) == []
    assert find_violations({"usual": Timing(3, 1), "tenfold": Timing(15, 10)}) == ["slow (usual)"]
    assert find_violations({"usual": Timing(1, 5), "tenfold": Timing(90, 50)}) == ["grows 90x"]
