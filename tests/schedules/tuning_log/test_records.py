"""Reading and writing tuning logs, and choosing among their records."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tir
from loopwright_runtime import UserError
from schedules import Epilogue, FusedLayers, Matmul
from schedules.tuning_log.records import Cpu, Record, append_records, read_log
from schedules.tuning_log.selection import list_unconfirmed_trials, rank_records
from schedules.workloads.keys import compute_workload_key, get_densities, replace_densities
from tests.support.schedules.harness import convert_operand_dtypes, make_conv, make_dense_view

BASE = Record("w", Cpu("x86_64-linux-gnu", "haswell", ("avx",)), 2, "f", {"n": 0}, "ok", (1.0,))


def make_record(n, seconds, default=(1.0, 1.0), **fields):
    return replace(BASE, knobs={"n": n}, seconds=seconds, default_seconds=default, **fields)


RECORDS = tuple(make_record(n, (0.5, 0.6)) for n in range(3))
LINES = [record.encode_line() for record in RECORDS]


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def test_truncated_log_loads_reports_line_and_accepts_appends(log):
    for length in range(len(LINES[1]) + 1):
        start, record_count = LINES[0] + LINES[1][:length], 1 + (length >= len(LINES[1]) - 1)
        invalid_lines = [2] if length and record_count == 1 else []
        log.write_bytes(start)
        assert (read_log(log).records, list(read_log(log).invalid_lines)) == (
            RECORDS[:record_count],
            invalid_lines,
        )
        append_records(log, RECORDS[2:])
        assert read_log(log).records == (*RECORDS[:record_count], RECORDS[2])
        log.write_bytes(start + LINES[2])
        assert read_log(log).records == (*RECORDS[:record_count], RECORDS[2])
        log.write_bytes(LINES[1][:length])
        assert len(read_log(log).records) == record_count - 1


def test_concurrent_appends_preserve_all_records(log):
    records = [make_record(n, (0.5,), error="x" * 9000) for n in range(200)]
    with ThreadPoolExecutor(4) as writers:
        list(writers.map(lambda record: append_records(log, [record]), records))
    assert sorted(read_log(log).records, key=lambda record: record.knobs["n"]) == records


def test_parser_ignores_blank_lines_crlf_bom_and_whitespace(log):
    respaced = json.dumps(json.loads(LINES[2]), sort_keys=True).encode()
    text = b"\xef\xbb\xbf" + LINES[0] + b"\n  \n\xef\xbb\xbf" + LINES[1] + respaced
    log.write_bytes(text.replace(b"\n", b"\r\n"))
    assert (read_log(log).records, read_log(log).warning) == (RECORDS, None)


@pytest.mark.parametrize(
    "change",
    [
        b"<<<<<<< HEAD",
        b"\xff\xfe",
        b"[" * 100_000,
        b"null",
        {"threads": True},
        {"threads": 0},
        {"seconds": [float("nan")]},
        {"seconds": [-1]},
        {"seconds": []},
        {"knobs": [1]},
        {"status": ["ok"]},
        {"target": "llvm"},
        {"format": "1"},
    ],
    ids=lambda change: str(change)[:30],
)
def test_invalid_line_is_reported_with_line_number(log, change):
    line = change if type(change) is bytes else json.dumps(json.loads(LINES[1]) | change).encode()
    log.write_bytes(LINES[0] + b"\n" + line + b"\n" + LINES[2])
    assert read_log(log).records == RECORDS[::2]
    assert "line 3 " in read_log(log).warning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('# tuned\n{"input": ["llvm", "conv2d"], "config": {}, "result": [[0.1], 0]}', "a TVM"),
        ('{"i": [["matmul", "llvm"], []], "r": [[0.1], 0, 1, 2], "v": "v0.6"}', "a TVM"),
        ('[0, [[[["GetBlock", [], ["C"], ["b0"]]], []], [0.1], {"kind": "llvm"}, []]]', "a TVM"),
        ('{"format": 2, "anything": "else"}', "has format 2, but .* reads format 1"),
        ("a,b\n1,2\n", "not a tuning log"),
        ("x" * (2 << 20), "over 1048576 bytes"),
    ],
    ids=["autotvm", "ansor", "meta", "newer", "csv", "long"],
)
def test_foreign_file_is_rejected_with_its_format(log, text, message):
    log.write_text(text)
    with pytest.raises(UserError, match=message):
        read_log(log)


def test_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not a file"):
        read_log(tmp_path)
    (tmp_path / "database_tuning_record.json").touch()
    with pytest.raises(UserError, match="a TVM"):
        read_log(tmp_path)


def test_failed_records_are_never_ranked():
    failures = [
        make_record(n, (1e-9,), status=s) for n, s in enumerate(("failed", "wrong", "timeout"))
    ]
    assert rank_records(failures) == []
    assert rank_records([*failures, make_record(1, (0.1,), won=True, stage="final"), BASE]) == [
        BASE
    ]


def test_faster_trial_is_unconfirmed_until_record_is_selected():
    noisy, steady, slow = (
        make_record(1, (0.01, 1.1)),
        make_record(2, (0.8, 0.9)),
        make_record(3, (2.0, 2.0)),
    )
    assert list_unconfirmed_trials([BASE, noisy, steady, slow]) == [steady, noisy]
    assert rank_records([BASE, noisy, steady, slow]) == []
    assert rank_records([BASE, slow]) == [BASE]
    selected = replace(steady, stage="final", won=True)
    assert rank_records([BASE, noisy, steady, selected]) == [selected, BASE]


HISTORY = [
    BASE,
    make_record(1, (0.1, 0.1), time=1.0),
    make_record(2, (0.5, 0.5), time=2.0, stage="final", won=True),
    make_record(2, (1.2, 1.2), time=3.0, stage="model"),
    make_record(3, (0.7, 0.7), time=3.0, stage="model", won=True),
    make_record(4, (0.8, 0.8), time=9.0, stage="model", won=True),  # from another log
]


@given(st.permutations(HISTORY))
def test_ranking_is_independent_of_record_order(records):
    assert [record.knobs["n"] for record in rank_records(records)] == [3, 4, 0]


def test_key_omits_only_density():
    data = make_dense_view(1, 8, 8, 4)
    first = make_conv(data, 4)
    others = [make_conv(data, 8), make_conv(data, 4, dilation=2), make_conv(data, 4, residual=True)]
    others.append(replace(first, data=replace(data, strides=(0, 64, 8, 1))))
    assert len({compute_workload_key(workload) for workload in (first, *others)}) == 5
    fused = FusedLayers((first, first))
    sparse = replace_densities(fused, (0.25, 0.5))
    assert get_densities(sparse) == (0.25, 0.5) and compute_workload_key(
        sparse
    ) == compute_workload_key(fused)


def test_quantized_key_is_independent_of_scale():
    def compute_key(scale, dtype):
        workload = convert_operand_dtypes(make_conv(make_dense_view(1, 8, 8, 4), 4), dtype, dtype)
        value = tir.cast(Epilogue.make_result_symbol(workload.accumulator_dtype), "float32") * scale
        return compute_workload_key(replace(workload, epilogue=Epilogue(value)))

    assert compute_key(0.0123, "int8") == compute_key(0.01231, "int8") == compute_key(3e-7, "int8")
    assert compute_key(0.0123, "float16") != compute_key(0.01231, "float16")


def test_key_matches_format_version_1():
    relu = Epilogue(tir.maximum(Epilogue.make_result_symbol(), 0))
    matmul = Matmul(
        make_dense_view(4, 8), make_dense_view(8, 2, constant=True), make_dense_view(4, 2), relu
    )
    assert compute_workload_key(matmul) == "matmul 4x8 8x2 -> 4x2 #f6b95561a913ef8f"
