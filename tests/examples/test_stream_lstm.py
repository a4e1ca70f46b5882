"""A streaming LSTM equals the whole-sequence result, from Python and from the C example."""

import numpy as np
import pytest

import relay_like
from tests.support.board import ROOT
from tests.support.c_programs import build_program, run_program
from tests.support.relay_like.onnx_models import make_random_array, run_onnxruntime
from tests.support.relay_like.streaming_models import LSTM_STATE, make_lstm_model
from tests.support.tolerance import assert_close

FRAMES = make_random_array(53, 1, 8)
SOURCE = (ROOT / "examples/stream_lstm.c").read_text()


@pytest.fixture(scope="module")
def expected():
    zeros = np.zeros((1, 1, 16), np.float32)
    return run_onnxruntime(make_lstm_model(), {"x": FRAMES, "h_in": zeros, "c_in": zeros})


def build_library(target="llvm"):
    dims = {"steps": relay_like.Dim(1, 16)}
    imported = relay_like.from_onnx(make_lstm_model(), dims=dims, state=LSTM_STATE)
    return relay_like.build(*imported, target, threads=2)


def check_output(result, expected):
    assert (result.returncode, result.stderr) == (0, b"")
    assert_close([np.frombuffer(result.stdout, np.float32)], [expected[0].ravel()])


def test_chunks_from_python(expected):
    with build_library().load(2) as model:
        chunks = [model.run({"x": x})[0] for x in np.split(FRAMES, [1, 17, 20, 36, 37])]
        assert_close([np.concatenate(chunks), *model.get_state().values()], expected)


def test_c_example_on_host(expected, tmp_path):
    program = build_program(SOURCE, build_library(), tmp_path)
    check_output(run_program(program, FRAMES.tobytes()), expected)


def test_c_example_on_board(expected, board, tmp_path):
    program = build_program(SOURCE, build_library(board.target), tmp_path)
    check_output(board.execute(program, input=FRAMES.tobytes()), expected)
