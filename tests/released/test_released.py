"""Logs and libraries written by a release load completely in every later release.

Each directory here was written by the release that names it, and is never written again:

    loopwright tune model.onnx --target "llvm -mcpu=x86-64" --threads 2 --log tuning.jsonl
    loopwright compile model.onnx --target "llvm -mcpu=x86-64" --threads 2 --log tuning.jsonl \
        -o model.so

Between the two, the log was reduced to its selected records and one trial of each algorithm.
"""

import gzip
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import relay_like
from loopwright import cli
from loopwright_runtime import UserError, load, read_description
from loopwright_runtime.cpu import get_host_architecture
from schedules.tuning_log.records import read_log
from tests.support.board import ROOT

FEEDS = {
    "image": np.random.default_rng(0).standard_normal((1, 4, 12, 12), np.float32),
    "classes": np.array([9, 0, 4]),
}
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/model.onnx"))
requires_x86 = pytest.mark.skipif(get_host_architecture() != "x86_64", reason="it runs x86-64 code")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda directory: directory.name)
def release(request):
    return request.param


@pytest.fixture
def released_library(release, tmp_path):
    path = tmp_path / "old.so"
    path.write_bytes(gzip.decompress((release / "model.so.gz").read_bytes()))
    return path


@pytest.fixture(scope="module")
def rebuilt_library(release):
    imported, log = relay_like.from_onnx(release / "model.onnx"), release / "tuning.jsonl"
    return relay_like.build(*imported, "llvm -mcpu=x86-64", tuning_log=log, threads=2)


def check_results(model, release):
    expected_outputs = onnxruntime.InferenceSession(release / "model.onnx").run(None, FEEDS)
    for actual, expected in zip(model.run(FEEDS), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_released_log_preserves_every_record_field(release):
    log = read_log(release / "tuning.jsonl")
    assert log.warning is None
    lines = (release / "tuning.jsonl").read_text().splitlines()
    for record, line in zip(log.records, lines, strict=True):
        written, read = json.loads(line), json.loads(json.dumps(record.to_dict()))
        del written["format"]
        assert {name: read[name] for name in written} == written


def test_released_log_tunes_every_kernel(rebuilt_library):
    """Breaking this forces users to tune again, so CHANGELOG.md must record such a change."""
    (entry,) = rebuilt_library.description["entries"]
    assert {kernel["tuning"] for kernel in entry["kernels"]} == {"tuned"}


@requires_x86
def test_library_built_from_released_log_is_correct(release, rebuilt_library):
    with rebuilt_library.load(2) as model:
        check_results(model, release)


def test_new_library_is_compatible_with_released_header(release, rebuilt_library, tmp_path):
    rebuilt_library.export_library(tmp_path / "model.so")
    old, new = (
        set(re.findall(r"^#define MODEL_\w+ .*", (directory / "model.h").read_text(), re.M))
        for directory in (release, tmp_path)
    )
    assert any("MODEL_SIGNATURE" in line for line in old) and old <= new


def test_released_library_description_lists_inputs(released_library):
    (entry,) = read_description(released_library)["entries"]
    assert [spec["name"] for spec in entry["inputs"]] == list(FEEDS)


@requires_x86
@pytest.mark.parametrize("threads", [1, 3])
def test_released_library_runs(release, released_library, threads):
    with load(released_library, threads) as model:
        with pytest.raises(UserError, match="out of range"):
            model.run(FEEDS | {"classes": [0, 0, 10]})
        check_results(model, release)
        assert len(model.time(FEEDS, runs=2).seconds) == 2
        assert len(model.profile(FEEDS, runs=2)) == len(model.kernels())


@requires_x86
def test_sharing_with_a_released_library_is_rejected(released_library, rebuilt_library):
    with load(released_library) as old, rebuilt_library.load() as new:
        with pytest.raises(UserError, match="same version of loopwright"):
            rebuilt_library.load(share_with=old)
        with pytest.raises(UserError, match="older release"):
            load(released_library, share_with=new)


@requires_x86
def test_log_and_profile_commands_read_released_files(release, released_library, tmp_path, capsys):
    def run_json_command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            cli.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    assert all(task["best"] for task in run_json_command("log", release / "tuning.jsonl")["tasks"])
    profile = run_json_command(
        "profile", released_library, "--runs=2", "--html", tmp_path / "page.html"
    )
    assert all(kernel["algorithm"] for kernel in profile["kernels"])


def test_changelog_and_distributions_have_same_version():
    (version,) = {
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]["version"]
        for directory in (ROOT, ROOT / "loopwright_runtime")
    }
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert headings[:2] == ["Unreleased", version]
    assert {directory.name for directory in RELEASES} == set(headings[1:])
