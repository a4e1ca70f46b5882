"""End-to-end tests of the command line."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from loopwright import cli, terminal
from loopwright.io.inputs import make_random_feeds
from loopwright.options import SourceOptions
from loopwright_runtime import TensorSpec

MARKUP_NAME = "[bold]é\x1b[2J:smile:=/"
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) - 5
X = np.arange(8, dtype=np.float32).reshape(2, 4) - 3
COMPILER_MODULES = {
    "tir",
    "schedules",
    "relay_like",
    "autotune",
    "onnx",
    "llvmlite",
    "islpy",
    "torch",
}


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["file"], name=MARKUP_NAME),
            helper.make_node("Relu", ["file"], [MARKUP_NAME]),
        ],
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info(MARKUP_NAME, TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(WEIGHT, "w")],
    )
    onnx.save(helper.make_model(graph), directory / "m.onnx")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["compile", f"{directory}/m.onnx", "--dim", "batch=2", "-o", f"{directory}/m.so"])
    np.savez(directory / "in.npz", x=X)
    np.savez(directory / "plain.npz", X)
    np.save(directory / "a=b.npy", np.asfortranarray(X.astype(">f4")))
    np.savez(directory / "other.npz", y=X)
    np.savez(directory / "double.npz", x=X.astype(np.float64))
    np.savez(directory / "short.npz", x=X[:1])
    np.savez(directory / "objects.npz", x=np.array([{}]))
    (directory / "cut.npz").write_bytes((directory / "in.npz").read_bytes()[:100])
    (directory / "cut.so").write_bytes((directory / "m.so").read_bytes()[:1000])
    (directory / "text.onnx").write_text("not a model")
    (directory / "empty").mkdir()
    return directory


@pytest.mark.parametrize(
    "line",
    [
        "m.so --inputs in.npz",
        "m.so --inputs plain.npz",
        "m.so --inputs a=b.npy",
        "m.so --inputs x=a=b.npy --threads 1",
        "m.onnx --inputs in.npz --samples in.npz --disable winograd,skip_zeros",
    ],
)
def test_run_writes_outputs_by_name(run_cli, tmp_path, line):
    result = run_cli(f"run {line} --outputs", tmp_path / "out.npz")
    assert result.code == 0
    assert "[bold]é\\x1b[2J:smile:=/" in result.out
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npz")[MARKUP_NAME], np.maximum(X @ WEIGHT, 0)
    )


@pytest.mark.parametrize(("file", "name"), [("m.so", "libm.so.1.0.0"), ("m.onnx", "m.so.onnx")])
def test_file_type_is_detected_with_multiple_suffixes(run_cli, tmp_path, file, name):
    shutil.copy(file, tmp_path / name)
    assert run_cli("run --inputs in.npz", tmp_path / name).code == 0


def test_cut_returns_intermediate_tensor(run_cli, tmp_path):
    assert run_cli("run m.onnx --inputs in.npz --cut file --outputs", tmp_path / "o.npz").code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "o.npz")["file"], X @ WEIGHT)


def test_run_accepts_saved_torch_program(run_cli, tmp_path):
    import torch

    layer = torch.nn.Linear(4, 3).eval()
    torch.export.save(torch.export.export(layer, (torch.from_numpy(X),)), tmp_path / "m.pt2")
    result = run_cli("run --inputs plain.npz --outputs", tmp_path / "out.npy", tmp_path / "m.pt2")
    assert result.code == 0
    expected = layer(torch.from_numpy(X)).detach().numpy()
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


def test_compile_cross_compiles_for_arm(run_cli, tmp_path):
    target = "llvm -mcpu=neoverse-n1"
    result = run_cli(
        "compile m.onnx --shape x=5x4 --json --target", target, "-o", tmp_path / "a.so"
    )
    report = json.loads(result.out)
    assert "aarch64" in report["target"]
    assert report["outputs"] == [{"name": MARKUP_NAME, "shape": [5, 3], "dtype": "float32"}]
    assert sorted(os.listdir(tmp_path)) == ["a.h", "a.so"]


def test_bench_reports_run_and_thread_counts(run_cli):
    report = json.loads(run_cli("bench m.so --runs 7 --threads 1 --json").out)
    assert (report["runs"], report["threads"]) == (7, 1)
    assert "over 7 runs on 1 thread" in run_cli("bench m.so --runs 7 --threads 1").out


def test_profile_reports_kernel_throughput(run_cli):
    report = json.loads(run_cli("profile m.so --runs 3 --threads 2 --json").out)
    (kernel,) = report["kernels"]
    assert MARKUP_NAME in kernel["sources"]
    assert kernel["gflops"] == pytest.approx(2 * 2 * 4 * 3 / kernel["seconds"] / 1e9)
    assert kernel["share_of_peak"] * 2 * report["core_peak_gflops"] == pytest.approx(
        kernel["gflops"]
    )
    assert "[bold]é\\x1b[2J:smile:=/" in run_cli("profile m.so --runs 3 --knobs --by-time").out


def test_demo_matches_reference(run_cli):
    result = run_cli("demo --size 32 --seconds 0 --json")
    assert result.code == 0
    assert json.loads(result.out)["error"] < 1e-4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile gone.onnx -o new.so", "gone.onnx"),
        ("compile text.onnx -o new.so", "text.onnx"),
        ("compile m.onnx -o new.so", "--dim"),
        ("compile m.onnx -o new.so --shape x=-1x4", "negative"),
        ("compile m.onnx -o new.so --shape 2x4", "input=1x3x224x224"),
        ("compile m.onnx -o new.so --shape x=2xx4", "input=1x3x224x224"),
        ("compile m.onnx -o new.so --dim batch=1.5", "batch=1"),
        ("compile m.onnx -o new.so --dim batch=1 --dim batch=2", "two values"),
        ("compile m.onnx -o new.so --dim batch=2 --target cuda", "cuda"),
        ("compile m.onnx -o new.so --dim batch=2 --disable winogard", "winograd"),
        ("compile m.onnx -o new.so --dim batch=2 --samples empty", "no samples"),
        ("compile m.onnx -o new.so --dim batch=2 --samples short.npz", "short.npz"),
        ("compile m.onnx -o gone/new.so", "directory does not exist"),
        ("compile m.onnx -o empty", "is a directory"),
        ("compile m.onnx -o ./m.onnx --dim batch=2", "another file"),
        ("compile m.so -o new.so", "already compiled"),
        ("run cut.so", "truncated"),
        ("run m.so --target llvm", "--target cannot be applied"),
        ("run m.so --inputs gone.npz", "No such file"),
        ("run m.so --inputs cut.npz", "not a valid numeric .npz"),
        ("run m.so --inputs objects.npz", "not a valid numeric .npz"),
        ("run m.so --inputs other.npz --outputs new.npz", "missing input 'x'"),
        ("run m.so --inputs double.npz", "float32"),
        ("run m.so --inputs short.npz", "(2, 4)"),
        ("run m.so --inputs in.npz --inputs in.npz", "twice"),
        ("run m.so --inputs in.npz --inputs plain.npz", "NAME=FILE.npy"),
        ("run m.so --inputs in.npz --outputs in.npz", "another file"),
        ("run m.pt2 --cut y", "ONNX"),
        ("run \x1b[2J.onnx", "\\x1b[2J.onnx"),
        ("run m.so --\x1b[2J", "\\x1b[2J"),
        ("run m.so \x1b[2J", "\\x1b[2J"),
        ("bnech m.so", "bench"),
        ("bench m.so --threads 0", "--threads"),
        ("bench m.so --seconds nan", "--seconds"),
    ],
)
def test_user_error_prints_message_and_modifies_no_file(run_cli, working_directory, line, message):
    def get_modification_times():
        return {file: file.stat().st_mtime_ns for file in working_directory.iterdir()}

    before, result = get_modification_times(), run_cli(line)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert get_modification_times() == before


@pytest.mark.parametrize(
    "text", ["1x3x8", "1X3X8", "1,3,8", "(1, 3, 8)", "[1 3 8]", " 1 x 3 x 8 ", "1\u00d73\u00d78"]
)
def test_shape_option_accepts_common_notations(text):
    assert SourceOptions("m.onnx", [f"a=b:0={text}"]).shapes == {"a=b:0": (1, 3, 8)}


def test_random_integer_feeds_are_valid_indices_and_masks():
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, mask, types = make_random_feeds(
        [TensorSpec(name, (1, 9), "int64") for name in names]
    ).values()
    assert mask.all() and not ids.any() and not types.any()


def test_json_output_encodes_nan_as_null(capsys):
    terminal.print_json({"max": float("nan")})
    assert json.loads(capsys.readouterr().out) == {"max": None}


def list_imported_modules(line, directory, status=0):
    command = [sys.executable, "-X", "importtime", "-m", "loopwright", *line.split()]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "XDG_CONFIG_HOME": str(directory)}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == status
    return {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}


@pytest.mark.parametrize("line", ["--help", "run m.so", "bench m.so --runs 1"])
def test_running_library_does_not_import_compiler(working_directory, line):
    imported = list_imported_modules(line, working_directory)
    assert "typer" in imported and not imported & COMPILER_MODULES
    assert ("numpy" in imported) == (line != "--help")


@pytest.mark.parametrize(
    ("line", "status"), [("log m.jsonl", 0), ("certificate", 0), ("boards --tracker a:b", 2)]
)
def test_log_and_tracker_commands_import_only_their_package(tmp_path, line, status):
    (tmp_path / "m.jsonl").touch()
    assert list_imported_modules(line, tmp_path, status) & COMPILER_MODULES in (
        {"schedules"},
        {"autotune"},
    )


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_is_listed_and_has_help(run_cli, name):
    assert f"\n  {name} " in run_cli("--help").out
    assert f"Usage: loopwright {name}" in run_cli(f"{name} --help").out


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_closed_stream_discards_its_output(stream, run_cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        result = run_cli("compile m.onnx --dim batch=2 -o closed.so")
        getattr(sys, stream).close()
    assert result.code == 0 and os.path.exists("closed.so")
