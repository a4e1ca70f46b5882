"""A board isolates kernels from tokens and clients from each other, and deletes their uploads."""

import errno
import gc
import os
import shutil
from contextlib import closing

import numpy as np
import pytest

from autotune.rpc.client import leases
from loopwright_runtime.measurement.trial import compute_digest
from loopwright_runtime.wire import calls
from tests.support.autotune import samples
from tests.support.autotune.lab import (
    KEY,
    TIMEOUT_SECONDS,
    Lab,
    is_alive,
    list_child_pids,
    wait_until,
)
from tests.support.autotune.samples import X, measure_sample, start_fake_board
from tests.support.loopwright_runtime.sandboxed import has_sandbox
from tir.linker.library import Address, Call, EntryPoint, Library, ObjectCode, TensorSpec
from tir.linker.toolchain import compile_c
from tir.target import Target

needs_sandbox = pytest.mark.skipif(not has_sandbox(), reason="the host has no Landlock")

PATH_BYTES = 4096
OPEN_KERNEL = """
int open_path(void **a, void *frame) { /* openat(AT_FDCWD, a[0], O_RDONLY) */
#ifdef __x86_64__
    long result = 257;
    __asm__ volatile("syscall" : "+a"(result) : "D"(-100L), "S"(a[0]), "d"(0L) : "rcx", "r11");
#else
    register long result __asm__("x0") = -100, flags __asm__("x2") = 0, number __asm__("x8") = 56;
    register void *path __asm__("x1") = a[0];
    __asm__ volatile("svc 0" : "+r"(result) : "r"(path), "r"(flags), "r"(number));
#endif
    *(int *)a[1] = result < 0 ? -result : 0;
    return 0;
}
"""
CLIENT_SCRIPT = """
import sys, time, autotune
remote = autotune.Remote(*sys.argv[1:3])
remote.load(sys.argv[3]).close()
print("uploaded", flush=True)
time.sleep(300)
"""
AGENT_WITHOUT_LANDLOCK = """
import sys
from loopwright_runtime import sandbox
from loopwright_runtime.board.__main__ import main
sandbox._CREATE_RULESET = -1  # no such system call, hence ENOSYS
sys.exit(main())
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), lease_seconds=3) as lab:
        lab.start_tracker()
        lab.board = lab.start_board()
        yield lab


def list_uploads(lab, directory="boards", name="*"):
    return [path for path in lab.directory.glob(f"{directory}/**/cache/*/{name}") if path.is_file()]


def build_open_library():
    """Return a library that outputs the errno from opening the path in its input, or 0."""
    target = Target.parse("llvm")
    code = ObjectCode("open_path", compile_c(OPEN_KERNEL, target.architecture, libc=False))
    inputs = [TensorSpec("path", (PATH_BYTES,), "uint8")]
    outputs = [TensorSpec("errno", (1,), "int32")]
    call = Call("open_path", (Address("input"), Address("output")))
    return Library(target, [code], [EntryPoint("main", inputs, outputs, [call])])


def open_on_board(model, path):
    encoded = np.frombuffer(os.fsencode(path).ljust(PATH_BYTES, b"\0"), np.uint8)
    return model.run({"path": encoded})[0][0]


@needs_sandbox
def test_kernel_cannot_read_tokens_or_other_clients_uploads(lab):
    with lab.open_remote() as owner, lab.open_remote() as other:
        assert measure_sample(owner).status == "ok"
        (trial_process,) = list_child_pids(lab.board)
        owner_uploads = list_uploads(lab)
        with other.load(build_open_library()) as model:
            assert not is_alive(trial_process)
            (own_upload,) = set(list_uploads(lab)) - set(owner_uploads)
            assert open_on_board(model, own_upload) == 0
            private_paths = [
                *owner_uploads,
                *lab.config_directory.iterdir(),
                own_upload.parent.parent,
            ]
            private_paths += [f"/proc/{lab.board.pid}/{name}" for name in ("environ", "mem")]
            assert [open_on_board(model, path) for path in private_paths] == [errno.EACCES] * 8


@needs_sandbox
def test_trial_process_is_sandboxed(lab):
    with lab.open_remote() as remote:
        assert measure_sample(remote).status == "ok"
        (child,) = list_child_pids(lab.board)
        filter_counts = []
        for pid in (lab.board.pid, child):
            with open(f"/proc/{pid}/status") as lines:
                filter_counts += [int(x.split()[1]) for x in lines if "Seccomp_filters" in x]
    assert filter_counts[1] == filter_counts[0] + 1


def test_uploads_persist_across_leases_until_client_disconnects(lab, monkeypatch):
    monkeypatch.setattr(leases, "IDLE_SECONDS", 0.05)
    wait_until(lambda: not list_uploads(lab))
    with lab.open_remote() as remote:
        assert measure_sample(remote).status == "ok"
        with lab.open_remote() as other:
            assert measure_sample(other).status == "ok"
            assert len(list_uploads(lab, name=compute_digest(X.tobytes()))) == 2
        wait_until(lambda: len(list_uploads(lab)) == 3)
        trial, blobs = samples.make_trial()
        corrupt_blobs = {name: bytes(len(blob)) for name, blob in blobs.items()}
        # The blobs are cached, so the corrupt copies are not sent.
        assert remote.measure_trial(trial, corrupt_blobs, float("inf")).status == "ok"
    wait_until(lambda: not list_uploads(lab) and not list_child_pids(lab.board))


def test_uploads_of_garbage_collected_client_are_deleted(lab):
    remote = lab.open_remote()
    assert measure_sample(remote).status == "ok" and list_uploads(lab)
    del remote
    gc.collect()
    wait_until(lambda: not list_uploads(lab))


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_uploads_of_killed_or_suspended_client_are_deleted(lab, tmp_path, fault):
    (tmp_path / "m.so").write_bytes(samples.make_library_bytes())
    client = lab.start_process("-c", CLIENT_SCRIPT, lab.address, KEY, tmp_path / "m.so")
    lab.wait_for_output(client, "uploaded")
    wait_until(lambda: not lab.list_holders())
    assert list_uploads(lab, name=compute_digest(samples.make_library_bytes()))
    getattr(lab, f"{fault}_process")(client)
    wait_until(lambda: not list_uploads(lab))
    lab.kill_process(client)


def test_jobs_continue_after_the_upload_directory_is_deleted(lab):
    with lab.open_remote() as remote:
        assert measure_sample(remote, pinned=True).status == "ok"
        shutil.rmtree(lab.directory / "boards/0/cache")
        assert measure_sample(remote, pinned=True).status == "ok"


def test_agent_deletes_uploads_on_restart_and_exit(lab):
    def start_board():
        return lab.start_board("--folder", lab.directory / "restarted", key="restarted")

    board = start_board()
    with lab.open_remote("restarted") as remote:
        assert measure_sample(remote).status == "ok"
        lab.kill_process(board)
        assert list_uploads(lab, "restarted")
        board = start_board()
        assert not list_uploads(lab, "restarted")
        assert measure_sample(remote).status == "ok"
        board.terminate()
        assert board.wait(TIMEOUT_SECONDS) == 0 and not list_uploads(lab, "restarted")


def test_board_adopts_tracker_keepalive_timeout(lab, monkeypatch):
    """With its initial timeout, the board would not detect the suspended tracker for 1 h."""
    monkeypatch.setattr(calls, "LEASE_SECONDS", 3600.0)
    with closing(start_fake_board(lab, "keepalive", "only")):
        wait_until(lambda: lab.list_boards("keepalive"))
        with lab.open_remote("keepalive") as remote:
            assert measure_sample(remote).status == "ok" and list_uploads(lab, "simulated")
            lab.suspend_process(lab.tracker)
            try:
                wait_until(lambda: not list_uploads(lab, "simulated"))
            finally:
                lab.resume_process(lab.tracker)


def test_agent_without_landlock_requires_no_sandbox_option(lab):
    options = ["--tracker", lab.address, "--key", "unconfined", "--folder", lab.directory / "plain"]
    message = lab.get_error_output(lab.start_process("-c", AGENT_WITHOUT_LANDLOCK, *options))
    assert "Landlock" in message and "--no-sandbox" in message and not lab.list_boards("unconfined")
    board = lab.start_process("-c", AGENT_WITHOUT_LANDLOCK, *options, "--no-sandbox")
    lab.wait_for_output(board, r"(?s)can read the board token.*registered with")
    with lab.open_remote("unconfined") as remote:
        assert measure_sample(remote).status == "ok"
    lab.kill_process(board)


@needs_sandbox
def test_upload_directory_readable_by_kernels_is_rejected(lab):
    script = (
        "import sys, pathlib, loopwright_runtime.board.__main__ as agent; "
        "agent.list_runtime_paths = lambda: [pathlib.Path.cwd() / 'lib']; sys.exit(agent.main())"
    )
    options = ["--tracker", lab.address, "--key", "readable", "--folder", "lib/uploads"]
    message = lab.get_error_output(lab.start_process("-c", script, *options))
    assert "clients' code can read" in message and "--folder" in message
