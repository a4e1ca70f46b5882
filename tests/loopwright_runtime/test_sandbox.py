"""What a sandboxed child process can and cannot do."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from loopwright_runtime import sandbox
from loopwright_runtime.child_process import ChildProcess
from loopwright_runtime.sandbox import Sandbox
from tests.support.loopwright_runtime import sandboxed

pytestmark = pytest.mark.skipif(not sandboxed.has_sandbox(), reason="the host has no Landlock")


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Yield a function that evaluates an expression in a child confined to `cache` and `work`."""
    root = tmp_path_factory.mktemp("sandbox")
    for name in ("cache", "work"):
        (root / name).mkdir()
    (root / "cache/upload").write_text("weights")
    (root / "token").write_text("secret")
    with pytest.MonkeyPatch.context() as patch, (root / "token").open() as token_file:
        patch.setenv("LAB_SECRET", "secret")
        os.set_inheritable(token_file.fileno(), True)
        child = ChildProcess(sandboxed.__name__, sandbox=Sandbox(f"{root}/cache", f"{root}/work"))
    with closing(child):
        child.send_request(f"os.chdir({str(root)!r})".encode(), 60)
        yield lambda source: child.send_request(source.encode(), 60).decode()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("open('cache/upload').read()", "weights"),
        ("open('work/output', 'x').write('abc')", "3"),
        ("threading.Thread().start()", "None"),
        ("bool(open('/proc/self/cgroup').read())", "True"),
        ("os.environ.get('LAB_SECRET')", "None"),
        ("open('token').read()", "EACCES"),
        ("os.listdir('.')", "EACCES"),
        ("open('cache/upload', 'a')", "EACCES"),
        ("open('created', 'x')", "EACCES"),
        ("os.symlink('../token', 'work/link')", "EACCES"),
        ("os.link('token', 'work/link')", "EXDEV"),
        ("os.mkfifo('work/fifo')", "EACCES"),
        ("os.chmod('token', 0o644)", "EPERM"),
        ("os.truncate('token', 0)", "EPERM"),
        ("open(f'/proc/{os.getppid()}/environ')", "EACCES"),
        ("open(f'/proc/{os.getppid()}/mem')", "EACCES"),
        ("open(f'/proc/{os.getppid()}/cmdline')", "EACCES"),
        ("os.readlink(f'/proc/{os.getppid()}/fd/1')", "EACCES"),
        ("socket.socket(socket.AF_UNIX)", "EPERM"),
        ("socket.socket(socket.AF_INET)", "EPERM"),
        ("os.fork() or os._exit(0)", "EPERM"),
    ],
)
def test_access_is_limited_to_two_directories(evaluate, source, expected):
    assert evaluate(source) == expected


def test_child_has_no_capabilities_or_inherited_descriptors(evaluate):
    process = Path("/proc", evaluate("os.getpid()"))
    assert "CapPrm:\t0000000000000000\n" in (process / "status").read_text()
    targets = {os.readlink(link) for link in (process / "fd").iterdir()}
    assert {target for target in targets if not target.startswith("pipe:")} == {f"{process}/cgroup"}
    assert os.readlink(process / "fd/2") != os.readlink("/proc/self/fd/2")


def test_checking_for_support_does_not_confine_the_caller(tmp_path):
    sandbox.check_sandbox_support()
    assert (tmp_path / "file").write_text("abc") == 3
