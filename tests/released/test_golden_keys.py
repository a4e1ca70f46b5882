"""Serialized names never change. Release 0.1.0 wrote `keys.json` from `golden_workloads.py`."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import relay_like
import tir
from loopwright_runtime.measurement.trial import Candidate, ExpectedOutput, Result, Trial
from relay_like import passes
from relay_like.ir.expr import Op
from schedules.ranking import ALGORITHMS
from schedules.workloads.keys import compute_workload_key
from tests.released.golden_workloads import WORKLOADS

EXPECTED_KEYS = json.loads((Path(__file__).parent / "0.1.0" / "keys.json").read_text())
PASS_NAMES = """
    keep_codes match_signedness integer_anchors eliminate_common fold_constants simplify
    recognize_norms sink_reshapes fold_requantize fold_pads trim_windows channels_last
    split_group_norms split_over_concats fold_scales fold_shuffles merge_matmuls
    merge_integer_matmuls nest_concats narrow_floats fuse write_in_place chain drop_transposes
    winograd skip_zeros
"""
OPERATOR_NAMES = """
    argsort bitcast broadcast_to cast centre concat conv cumsum dequantize extremes gather_elements
    gather_nd layer_norm matmul pad pool quantize recode reduce reshape scatter_elements scatter_nd
    slice softmax take transpose where
"""


def compute_keys():
    return {name: compute_workload_key(workload) for name, workload in WORKLOADS.items()}


def list_subclasses(base):
    return [
        subclass for child in base.__subclasses__() for subclass in (child, *list_subclasses(child))
    ]


def test_keys_equal_the_released_keys():
    assert compute_keys() == EXPECTED_KEYS


def test_keys_ignore_the_printer_and_numpy_print_options(monkeypatch):
    monkeypatch.setattr(tir.Expr, "__repr__", lambda self: "expression")
    monkeypatch.setattr(tir.Tensor, "__repr__", lambda self: "tensor")
    with np.printoptions(legacy="1.13"):
        assert compute_keys() == EXPECTED_KEYS


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_knob_has_an_explicit_serialized_name(name):
    assert all("name" in knob.metadata for knob in fields(ALGORITHMS[name]))


def test_released_pass_names_are_accepted():
    assert passes.validate_pass_names(PASS_NAMES.split()) == set(PASS_NAMES.split())


def test_released_operator_names_are_explicit():
    operators = [op for op in list_subclasses(Op) if op.__module__.startswith(relay_like.__name__)]
    assert {vars(op).get("name") for op in operators} >= set(OPERATOR_NAMES.split())


def test_board_messages_keep_serialized_field_names():
    trial = json.loads(Trial((Candidate("library"),), (), (ExpectedOutput("blob"),)).to_json())
    expected_names = [
        (trial, "candidates inputs expected threads rounds seconds least_runs most_runs"),
        (trial, "hopeless_seconds cold_bytes by_kernel timeout"),
        (trial["candidates"][0], "library entry pack weights"),
        (trial["expected"][0], "blob tolerance bfloat16"),
        (json.loads(Result("ok").to_json()), "status error seconds kernel_seconds"),
    ]
    for message, names in expected_names:
        assert message.keys() >= set(names.split())
