"""Trials on this machine, with faulty kernels written in LLVM IR."""

import io
from dataclasses import replace

import numpy as np
import pytest

from autotune import Host
from loopwright_runtime import TensorSpec, UserError
from loopwright_runtime.measurement.measure import TrialMeasurer
from loopwright_runtime.measurement.trial import (
    Candidate,
    ExpectedOutput,
    Result,
    Trial,
    compute_digest,
)
from tir import Target
from tir.codegen import llvm
from tir.linker.library import Address, Call, EntryPoint, Library, ObjectCode

ARGUMENTS = "%in = load ptr, ptr %a\n%p = getelementptr ptr, ptr %a, i64 1\n%out = load ptr, ptr %p"
COPY = "%v = load <4 x float>, ptr %in, align 4\nstore <4 x float> %v, ptr %out, align 4\n"
BODIES = {
    "copy": f"{COPY}ret i32 0",
    "idle": "ret i32 0",
    "crash": "store volatile i32 0, ptr inttoptr (i64 8 to ptr)\nret i32 0",
    "hang": "br label %l\nl:\nstore volatile i32 0, ptr %out\nbr label %l",
    "stale": f"{COPY}store float 9.0, ptr %in\nret i32 0",  # correct only in the first run
}
X = np.array([1, 2, np.inf, np.nan], np.float32)


@pytest.fixture(scope="module")
def blobs():
    target, spec = Target.parse("llvm"), TensorSpec("x", (4,), "float32")
    objects, entries = [], []
    for name, body in BODIES.items():
        text = f"define hidden i32 @k_{name}(ptr %a, ptr %f) {{\n{ARGUMENTS}\n{body}\n}}"
        objects.append(ObjectCode(f"k_{name}", llvm.compile_object(text, target)))
        call = Call(f"k_{name}", (Address("input"), Address("output")))
        entries.append(EntryPoint(name, [spec], [spec], [call]))
    second = Call("k_copy", (Address("input", 1), Address("output")))
    entries.append(EntryPoint("packed", [spec, spec], [spec], [second]))
    file = io.BytesIO()
    Library(target, objects, entries).write(file)
    return {
        compute_digest(blob): blob for blob in (file.getvalue(), X.tobytes(), (X + 0.5).tobytes())
    }


@pytest.fixture(scope="module")
def host():
    device = Host()
    device.open()
    yield device
    device.close()


def make_trial(blobs, *entries, **fields):
    library, x, _ = blobs
    candidates = tuple(Candidate(library, entry) for entry in entries)
    return replace(Trial(candidates, (x,), (ExpectedOutput(x),), timeout=60), **fields)


@pytest.mark.parametrize(
    ("entry", "status", "message"),
    [
        ("idle", "wrong", "3 of the 4 values"),
        ("stale", "wrong", "element 0 is 9.0"),
        ("crash", "crashed", "SIGSEGV"),
        ("hang", "timeout", "timeout of 0.2 s: increase --timeout"),
        ("absent", "failed", "no entry point"),
    ],
)
def test_faulty_kernel_fails_only_one_trial(host, blobs, entry, status, message):
    result = host.measure_trial(
        make_trial(blobs, entry, timeout=0.2 if entry == "hang" else 60), blobs, 0
    )
    assert (result.status, result.seconds) == (status, ()) and message in result.error
    valid_result = host.measure_trial(make_trial(blobs, "copy", "copy", rounds=3), blobs, 0)
    assert valid_result.status == "ok" and np.shape(valid_result.seconds) == (2, 3)


def test_outputs_are_compared_within_tolerance(host, blobs):
    for tolerance, status in ((0.6, "ok"), (0.4, "wrong")):
        expected = (ExpectedOutput(list(blobs)[2], tolerance),)
        assert (
            host.measure_trial(make_trial(blobs, "copy", expected=expected), blobs, 0).status
            == status
        )


def test_each_timed_run_uses_separate_copy_of_packed_weights(blobs, tmp_path, monkeypatch):
    for name, blob in blobs.items():
        (tmp_path / name).write_bytes(blob)
    input_sets, original = [], TrialMeasurer._make_cold_inputs
    monkeypatch.setattr(
        TrialMeasurer, "_make_cold_inputs", lambda *a: input_sets.extend(t := original(*a)) or t
    )
    candidate = Candidate(next(iter(blobs)), "packed", pack="copy", weights=(1,))
    trial = make_trial(blobs, candidates=(candidate,), cold_bytes=1 << 20, min_runs=5, max_runs=5)
    assert (
        TrialMeasurer().measure_trial(trial, {name: str(tmp_path / name) for name in blobs}).status
        == "ok"
    )
    assert [len({inputs[n].ctypes.data for inputs in input_sets}) for n in (0, 1)] == [1, 5]
    assert all(inputs[1].tobytes() == X.tobytes() for inputs in input_sets)


def test_json_round_trip_and_invalid_trial_rejection(blobs):
    trial, result = make_trial(blobs, "copy"), Result("ok", "", ((1.0, 2.0),), (((1.0, 2.0),),))
    assert (Trial.from_json(trial.to_json()), Result.from_json(result.to_json())) == (trial, result)
    for text in (replace(trial, inputs=("../x",)).to_json(), "[]", "{"):
        with pytest.raises(UserError, match="not a trial"):
            Trial.from_json(text)
