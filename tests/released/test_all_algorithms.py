"""Every record of a released log, for every workload kind and algorithm, builds the timed code.

Release 0.1.0 wrote `0.1.0/all_algorithms`, which is never written again. It tuned the three models
for TARGET and THREAD_COUNT into `tuning.jsonl`, over a few configurations of each algorithm.
`steps.json.gz` has `str(schedule)` for each of those, by workload key and configuration.
"""

import gzip
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import relay_like
import schedules
from autotune.tuner import prepare_network
from loopwright_runtime import UserError
from relay_like.builder import Options, plan
from relay_like.tuning import extract_tasks
from schedules.algorithms.depthwise import Window
from schedules.components.register_tile import Tile
from schedules.ranking import ALGORITHMS
from schedules.tuning_log.legacy_records import upgrade_record
from schedules.tuning_log.records import append_records, read_log
from schedules.tuning_log.replay import load_configuration
from schedules.tuning_log.selection import group_by_workload
from schedules.workloads.keys import compute_workload_key, replace_densities
from tir import Target

DIRECTORY = Path(__file__).parent / "0.1.0" / "all_algorithms"
MODEL_NAMES = ("convolutions", "transformer", "quantized")
TARGET, THREAD_COUNT = Target.parse("llvm -mcpu=x86-64-v3"), 2
OPTIONS = Options.of(TARGET, THREAD_COUNT)
LOG = read_log(DIRECTORY / "tuning.jsonl")
RELEASED_STEPS = json.loads(gzip.decompress((DIRECTORY / "steps.json.gz").read_bytes()))
# Its schedule has gained an accuracy guard since, so only its tiling is compared.
RELEASED_ALGORITHMS = "direct skip_zeros winograd window planar rows query_blocks generic"
RESCHEDULED_ALGORITHMS = {"winograd"}
TILE_SPLITS = ("s = s.split(s.loop('out', 'm", "s = s.split(s.loop('out', 'k")
RECORDS = list(
    {(record.workload, record.configuration_text): record for record in LOG.records}.values()
)


@cache
def import_model(name):
    return relay_like.from_onnx(DIRECTORY / f"{name}.onnx")


@cache
def get_workloads(*model_names):
    programs = [plan(*import_model(name), OPTIONS) for name in model_names or MODEL_NAMES]
    return {
        compute_workload_key(k.workload): k.workload
        for program in programs
        for k in program.kernels
    }


def get_configuration(record, target=TARGET):
    workload = get_workloads()[record.workload]
    return load_configuration(upgrade_record(record, workload), workload, target)


def assert_released_steps(record, target=TARGET):
    workload = replace_densities(get_workloads()[record.workload], record.density)
    schedule = schedules.make_schedule(
        workload, get_configuration(record, target), target, THREAD_COUNT
    )
    actual, expected = (
        str(schedule).splitlines(),
        RELEASED_STEPS[record.workload][record.configuration_text],
    )
    if record.algorithm in RESCHEDULED_ALGORITHMS:
        expected = [step for step in expected if step.startswith("s = s.split(")]
        actual = [step for step in actual if step in expected]
    elif any(step.startswith("s = s.tensorize(") for step in expected):
        # Bytes are now widened in a copy, so only the rows and columns of the tile are compared.
        actual, expected = (
            [step for step in steps if step.startswith(TILE_SPLITS)] for steps in (actual, expected)
        )
        assert expected
    assert actual == expected, record.configuration_text


def test_log_covers_every_workload_kind_and_algorithm():
    kinds = {record.workload.split()[0] for record in RECORDS}
    assert kinds == {"conv", "pool", "chain", "matmul", "attention", "stages"}
    assert {record.algorithm for record in RECORDS} == set(RELEASED_ALGORITHMS.split())
    assert set(RELEASED_ALGORITHMS.split()) <= set(ALGORITHMS)
    assert LOG.warning is None


def test_records_serialize_to_the_released_bytes():
    lines = (DIRECTORY / "tuning.jsonl").read_bytes().splitlines(keepends=True)
    assert [record.encode_line() for record in LOG.records] == lines


def test_every_key_is_still_produced():
    assert get_workloads().keys() == RELEASED_STEPS.keys()


def test_records_give_the_released_steps():
    for record in RECORDS:
        assert_released_steps(record)


def test_paired_record_is_rejected_where_the_rows_may_be_different_samples():
    (record,) = (r for r in RECORDS if r.workload.startswith("matmul") and "paired" in r.knobs)
    workload = replace(get_workloads()[record.workload], is_single_sample=False)
    with pytest.raises(UserError, match="different samples"):
        load_configuration(record, workload, TARGET)


@pytest.fixture
def refitted_target(monkeypatch):
    """A target and a cost model that rank the tiles and windows differently."""
    monkeypatch.setattr(
        Tile, "estimate_cycles", lambda self, *_, **__: (self.rows * self.vectors) ** 3
    )
    monkeypatch.setattr(Window, "cycles", lambda self, *_: self.pixels)
    return replace(TARGET, fma_pipes=1, fma_latency=9, issue_width=2, memory_bytes_per_cycle=0.5)


@pytest.fixture
def program():
    return plan(*import_model("convolutions"), OPTIONS)


def test_refitted_cost_model_changes_no_replayed_schedule(request):
    workloads = get_workloads()  # Before refitting: the cost model also decides layer fusion.
    target = request.getfixturevalue("refitted_target")
    unlisted_algorithms = set()
    for record in RECORDS:
        configuration = get_configuration(record, target)
        space = configuration.space(workloads[record.workload], schedules.Machine(target, 2))
        if configuration.base_configuration not in space:
            unlisted_algorithms.add(record.algorithm)
            assert_released_steps(record, target)
    assert unlisted_algorithms >= {"direct", "rows", "query_blocks", "winograd"}


def test_tuning_resumes_with_unenumerated_selected_record(program, refitted_target):
    workloads = {compute_workload_key(k.workload): k.workload for k in program.kernels}
    selected_records = [r for r in LOG.records if r.algorithm == "rows" and r.won]
    selected = upgrade_record(selected_records[-1], workloads[selected_records[-1].workload])
    model_tasks = extract_tasks(*import_model("convolutions"), OPTIONS)
    for records in ([], [selected]):
        tasks = prepare_network(model_tasks, logged_records=records).tasks.values()
        texts = {configuration.text for task in tasks for configuration in task.configurations}
        assert (selected.configuration_text in texts) == bool(records)


@pytest.mark.parametrize("value", [0, -1, 10**12, 2.0, None, [1], "", "9" * 5000, "99x99 9:inner"])
def test_corrupt_knobs_are_rejected(value):
    records = {(r.algorithm, r.workload.split()[0], *r.knobs): r for r in RECORDS}
    for record in records.values():
        upgraded = upgrade_record(record, get_workloads()[record.workload])
        for original in (record, upgraded):
            for name in original.knobs.keys() - ({"first", "last"} if value == 0 else set()):
                with pytest.raises(UserError):
                    get_configuration(replace(original, knobs={**original.knobs, name: value}))


def test_record_of_an_inapplicable_algorithm_is_rejected():
    examples = {record.algorithm: record for record in RECORDS}
    del examples["generic"]
    stages_key = next(key for key in RELEASED_STEPS if key.startswith("stages"))
    for record in examples.values():
        with pytest.raises(UserError):
            get_configuration(replace(record, workload=stages_key))


def test_winograd_record_is_rejected_where_its_rounding_is_not_acceptable():
    record = next(r for r in RECORDS if r.algorithm == "winograd" and "conv" in r.workload)
    conv = replace(get_workloads()[record.workload], winograd_rejection="it reaches sqrt")
    with pytest.raises(UserError, match="it reaches sqrt"):
        load_configuration(record, conv, TARGET)


@pytest.mark.skipif(
    not set(TARGET.features) <= set(Target.parse("llvm").features), reason="it runs AVX2 code"
)
@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_every_record_builds_a_correct_kernel(model_name, tmp_path):
    """Build the model once for each index, with each kernel's record at that index selected."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(DIRECTORY / f"{model_name}.onnx", options)
    generator = np.random.default_rng(0)
    feeds = {x.name: generator.standard_normal(x.shape, np.float32) for x in session.get_inputs()}
    expected_outputs = session.run(None, feeds)
    # A quantized activation that is near a rounding boundary can differ by one step.
    tolerance = 1e-2 if model_name == "quantized" else 2e-5
    groups = [group_by_workload(RECORDS)[key] for key in get_workloads(model_name)]
    for index in range(max(map(len, groups))):
        records = [replace(group[index % len(group)], won=True, default=False) for group in groups]
        append_records(log_path := tmp_path / f"{index}.jsonl", records)
        library = relay_like.build(
            *import_model(model_name), TARGET, tuning_log=log_path, threads=2, strict=True
        )
        built_knobs = [kernel["knobs"] for kernel in library.description["entries"][0]["kernels"]]
        assert built_knobs == [get_configuration(record).knobs for record in records]
        with library.load(THREAD_COUNT) as model:
            for actual, expected in zip(model.run(feeds), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_complete_log_tunes_every_kernel(model_name):
    bound = relay_like.params.bind_params(*import_model(model_name))
    result = relay_like.builder.plan_build(bound, OPTIONS, DIRECTORY / "tuning.jsonl", strict=True)
    assert result.tuned_count == len(get_workloads(model_name))
