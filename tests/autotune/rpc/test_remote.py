"""`Remote` against a real tracker and board: models, trials and uploads."""

import gc
import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from autotune import Remote
from autotune.measurement.device import DeviceLostError
from autotune.rpc.client import leases
from loopwright.cli import main
from loopwright_runtime import UserError
from loopwright_runtime.cpu import count_usable_cores, get_host_architecture
from loopwright_runtime.measurement.trial import compute_digest
from tests.support.autotune import samples
from tests.support.autotune.lab import (
    KEY,
    TIMEOUT_SECONDS,
    get_peak_memory,
    is_alive,
    wait_for_busy_child,
    wait_until,
)
from tests.support.autotune.samples import X, measure_sample, start_fake_board
from tests.support.loopwright_runtime import kernels
from tir.linker.library import Call, EntryPoint
from tir.target import Target


@pytest.fixture
def remote(lab):
    with lab.open_remote() as remote:
        yield remote


def test_remote_target_matches_board_cpu(lab, remote):
    cores = count_usable_cores()
    assert Target.parse(remote.target) == Target.parse(f"llvm -num-cores={cores}")


def test_remote_model_matches_local_model_interface(remote, tmp_path):
    library = kernels.make_add_library(X, name="in put/\N{SNOWMAN}")
    library.export_library(tmp_path / "m.so")
    feeds = {"in put/\N{SNOWMAN}": X[::-1]}
    with library.load(2) as local, remote.load(tmp_path / "m.so", 2) as model:
        (tmp_path / "m.so").unlink()
        for name in ("inputs", "outputs", "threads", "description"):
            assert getattr(model, name) == getattr(local, name)
        np.testing.assert_array_equal(model.run(feeds), local.run(feeds))
        out = [np.zeros(2 * X.size, np.float32)[::2]]
        assert model.run(feeds, out=out)[0] is out[0]
        np.testing.assert_array_equal(out[0], X + X[::-1])
        timing = model.time(feeds, runs=np.int64(7))
        assert len(timing.seconds) == 7 and timing.best > 0
        assert len(model.time(feeds, seconds=0).seconds) == 3
        assert len(model.profile(feeds, runs=2)) == len(model.kernels()) == 1
        for invalid_call in (lambda m: m.run({"x": X}), lambda m: m.time(feeds, runs=0)):
            with pytest.raises(UserError) as local_error:
                invalid_call(local)
            with pytest.raises(UserError) as remote_error:
                invalid_call(model)
            assert str(local_error.value) == str(remote_error.value)
    with pytest.raises(UserError, match="closed"):
        model.run(feeds)


def test_close_frees_cached_output_buffer(remote):
    count, large = kernels.make_integer_specs("n", 1), kernels.make_integer_specs("large", 1 << 19)
    entry = EntryPoint("main", count, large, [Call("copy_word", (kernels.IN, kernels.OUT))])
    with remote.load(kernels.make_library(entry)) as model:
        tracemalloc.start()
        try:
            assert model.run({"n": [7]})[0][0] == 7
            allocated = tracemalloc.get_traced_memory()[0]
            model.close()
            freed = allocated - tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert freed > large[0].nbytes / 2


def test_model_crash_or_hang_fails_only_one_call(lab):
    with lab.open_remote(timeout=1) as remote, remote.load(samples.make_library()) as model:
        with pytest.raises(UserError, match="SIGSEGV"):
            model.run({"x": X}, entry="crash")
        with pytest.raises(UserError, match=r"timeout of 1 s.*LOOPWRIGHT_RUN_TIMEOUT"):
            model.run({"x": X}, entry="endless")
        np.testing.assert_array_equal(model.run({"x": X})[0], 2 * X)


def test_library_that_board_cannot_load_is_rejected(lab, remote):
    other = {"x86_64": "aarch64", "aarch64": "x86_64"}[get_host_architecture()]
    with pytest.raises(UserError, match=f"built for {other}, but the boards"):
        remote.load(kernels.make_add_library(X, f"llvm -mtriple={other}"))
    with pytest.raises(UserError, match=r"on the board .*cannot load the library: .*core"):
        remote.load(samples.make_library(), cores=[4000])
    wait_until(lambda: not lab.list_holders())


def test_open_models_share_one_lease_until_all_are_closed(lab, remote):
    first, second = remote.load(samples.make_library()), remote.load(kernels.make_mirror_library(1))
    np.testing.assert_array_equal(first.run({"x": X})[0], 2 * X)
    first.close()
    np.testing.assert_array_equal(second.run({"x": X})[0], X + 4)
    with lab.open_remote(wait=0.3) as other, pytest.raises(UserError, match="'lab' is in use"):
        other.load(samples.make_library())
    del second
    gc.collect()
    wait_until(lambda: not lab.list_holders())


def test_crash_or_infinite_loop_fails_only_one_trial(remote):
    crashed, endless = (
        measure_sample(remote, "crash"),
        measure_sample(remote, "endless", timeout=0.1),
    )
    assert crashed.status == "crashed" and "SIGSEGV" in crashed.error
    assert endless.status == "timeout" and not endless.seconds
    assert "0.1 s" in endless.error and "--timeout" in endless.error
    assert measure_sample(remote).status == "ok"


def test_queue_time_does_not_count_toward_trial_timeout(lab, remote):
    with lab.open_remote() as other, ThreadPoolExecutor(1) as threads:
        with other.load(samples.make_library()):
            queued = threads.submit(measure_sample, remote, timeout=1.5)
            time.sleep(1.6)
            assert not queued.done()
        assert queued.result(TIMEOUT_SECONDS).status == "ok"


def test_close_aborts_trial_and_kills_kernel_process(lab, remote):
    assert measure_sample(remote).status == "ok"
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(measure_sample, remote, "endless")
        child = wait_for_busy_child(lab.board)
        remote.close()
        with pytest.raises(DeviceLostError, match="closed"):
            running.result(TIMEOUT_SECONDS)
    wait_until(lambda: not is_alive(child) and not lab.list_holders())


def test_later_trial_uploads_only_uncached_blobs(remote):
    assert measure_sample(remote, variant=1).status == "ok"
    trial, blobs = samples.make_trial(variant=2)
    # If these were sent again, they would fail the hash check.
    corrupt_blobs = {name: bytes(len(blobs[name])) for name in trial.blobs[1:]}
    assert (
        remote.measure_trial(
            trial, blobs | corrupt_blobs, time.monotonic() + TIMEOUT_SECONDS
        ).status
        == "ok"
    )


def test_upload_with_wrong_hash_is_rejected(lab, remote):
    trial, blobs = samples.make_trial(variant=3)
    name = trial.blobs[0]
    with pytest.raises(DeviceLostError, match="does not match its hash"):
        remote.measure_trial(
            trial, blobs | {name: blobs[name][::-1]}, time.monotonic() + TIMEOUT_SECONDS
        )
    assert not list(lab.directory.glob(f"boards/**/{name}"))
    assert measure_sample(remote, variant=3).status == "ok"


def test_tracker_does_not_buffer_upload_for_slow_board(lab, remote):
    size = 100 << 20
    library = samples.make_library(weights=np.ones(size, np.uint8))
    before = get_peak_memory(lab.tracker)
    with remote.load(samples.make_library()), ThreadPoolExecutor(1) as threads:
        loading = threads.submit(remote.load, library)
        wait_until(lambda: list(lab.directory.glob("boards/*/work/upload")) or loading.done())
        lab.suspend_process(lab.board)
        time.sleep(0.7)
        lab.resume_process(lab.board)
        with loading.result(TIMEOUT_SECONDS) as model:
            np.testing.assert_array_equal(model.run({"x": X})[0], 2 * X)
    assert get_peak_memory(lab.tracker) - before < size / 2


def test_board_cache_stays_within_disk_limit(lab):
    board = lab.start_board("--disk-mb", 1, "--folder", lab.directory / "small", key="small")
    with lab.open_remote("small") as remote:
        for variant in range(100):
            entry = {7: "crash", 32: "endless"}.get(variant % 50, "main")
            timeout = 0.05 if entry == "endless" else TIMEOUT_SECONDS
            status = measure_sample(remote, entry, variant, timeout, seconds=0).status
            assert status == {"main": "ok", "crash": "crashed", "endless": "timeout"}[entry]
        with pytest.raises(UserError, match=r"limit is 1 MB.*--disk-mb"):
            remote.load(samples.make_library(weights=bytes(2 << 20)))
        assert not list(lab.directory.glob("small/0/work/*"))
        cached = list(lab.directory.glob("small/0/cache/*/*"))
        assert compute_digest(X.tobytes()) in {path.name for path in cached}
        assert 1 << 19 < sum(path.stat().st_size for path in cached) <= 1 << 20
    board.terminate()
    assert board.wait(TIMEOUT_SECONDS) == 0


def test_client_uses_all_boards_and_pinned_trials_use_one(lab):
    with ExitStack() as stack:
        for name in "abc":
            stack.enter_context(closing(start_fake_board(lab, "three", name)))
        wait_until(lambda: len(lab.list_boards("three")) == 3)
        remote = stack.enter_context(lab.open_remote("three"))
        threads = stack.enter_context(ThreadPoolExecutor(3))

        def collect_board_names(pinned):
            results = threads.map(lambda _: measure_sample(remote, pinned=pinned), range(12))
            return {result.error for result in results}

        assert remote.get_slot_count() == 3
        wait_until(lambda: collect_board_names(pinned=False) == set("abc"))
        pinned_names = collect_board_names(pinned=True)
        wait_until(lambda: len(lab.list_holders("three")) == 1)  # the other leases have expired
        collect_board_names(pinned=False)
        assert len(pinned_names | collect_board_names(pinned=True)) == 1


def test_busy_client_releases_lease_after_time_slice(lab, monkeypatch):
    monkeypatch.setattr(leases, "TIME_SLICE_SECONDS", 0.1)
    stop = threading.Event()
    with closing(start_fake_board(lab, "one", "only")), ThreadPoolExecutor(2) as threads:
        wait_until(lambda: lab.list_boards("one"))
        with lab.open_remote("one") as busy_client, lab.open_remote("one") as other:
            loop = threads.submit(wait_until, lambda: measure_sample(busy_client) and stop.is_set())
            wait_until(lambda: lab.list_holders("one"))
            assert measure_sample(other).status == "ok"
            stop.set()
            assert loop.result(TIMEOUT_SECONDS)


def test_commands_on_board_match_local_results(lab, tmp_path, capsys, monkeypatch):
    def run_json_command(*arguments):
        with pytest.raises(SystemExit) as end:
            main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert end.value.code == 0, printed.err
        return json.loads(printed.out)

    model = tmp_path / "m.onnx"
    samples.save_network(model)
    remote_options = ["--tracker", lab.address, "--key", KEY]
    assert run_json_command("run", model, *remote_options) == run_json_command("run", model)
    monkeypatch.setenv("LOOPWRIGHT_TRACKER", lab.address)
    timing = run_json_command("bench", model, "--key", KEY, "--runs", 4, "--threads", 1)
    assert (timing["runs"], timing["threads"]) == (4, 1)
    profile = run_json_command("profile", model, "--key", KEY, "--runs", 2)
    assert profile["core_peak_gflops"] > 0 and all(k["seconds"] > 0 for k in profile["kernels"])
    (listed,) = [board for board in run_json_command("boards")["boards"] if board["key"] == KEY]
    assert Target.parse(listed["target"]) == Target.parse("llvm")
    with pytest.raises(SystemExit, match="2"):
        main(["run", str(model), "--tracker", lab.address])
    assert "needs --key" in (message := capsys.readouterr().err) and repr(KEY) in message


@pytest.mark.parametrize("wait", [0, -1, float("nan"), "soon", [1]])
def test_invalid_wait_timeout_is_rejected(wait):
    with pytest.raises(UserError, match="wait must be a number of seconds"):
        Remote("127.0.0.1:9190", KEY, wait=wait)
