"""The parts of the board agent that need no tracker."""

import hashlib
import runpy
import shutil
import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.json_format import MessageToDict

from loopwright_runtime import UserError
from loopwright_runtime.board.identity import identify_cpu
from loopwright_runtime.board.store import Store
from loopwright_runtime.wire import wire_pb2
from loopwright_runtime.wire.address import Address
from tests.support.board import ROOT


def test_generated_protobuf_code_is_up_to_date(tmp_path):
    """Compare descriptors, since the generated text differs between protoc releases."""
    module = runpy.run_path(str(ROOT / "scripts/generate_wire.py"))["generate_module"](tmp_path)
    dump = "import sys, wire_pb2; sys.stdout.buffer.write(wire_pb2.DESCRIPTOR.serialized_pb)"
    generated = subprocess.check_output([sys.executable, "-c", dump], cwd=module.parent)
    checked_in_descriptor, generated_descriptor = (
        FileDescriptorSet().file.add(),
        FileDescriptorSet().file.add(),
    )
    checked_in_descriptor.ParseFromString(wire_pb2.DESCRIPTOR.serialized_pb)
    generated_descriptor.ParseFromString(generated)
    assert MessageToDict(checked_in_descriptor) == MessageToDict(generated_descriptor), (
        "run scripts/generate_wire.py"
    )
    checked_in = ROOT / module.relative_to(tmp_path)
    assert "runtime_version as" not in module.read_text() + checked_in.read_text()
    stubs = checked_in.with_suffix(".pyi").read_text()
    for message in checked_in_descriptor.message_type:
        assert all(f"    {field.name}: " in stubs for field in message.field)


@pytest.mark.parametrize(
    ("text", "expected", "loopback"),
    [
        ("127.0.0.9:80", "127.0.0.9:80", True),
        (" LocalHost:80\n", "127.0.0.1:80", True),
        ("[::1]", "[::1]:9190", True),
        ("lab-1.example", "lab-1.example:9190", False),
        ("127.1", "127.1:9190", False),
    ],
)
def test_address_is_parsed_and_normalized(text, expected, loopback):
    address = Address.parse(text)
    assert (str(address), address.is_loopback) == (expected, loopback)


@pytest.mark.parametrize("text", ["", ":9190", "a:b", "a:65536", "unix:/tmp/s", "http://a:1", None])
def test_invalid_address_is_rejected(text):
    with pytest.raises(UserError, match="HOST:PORT"):
        Address.parse(text)


def make_cpuinfo(*parts):
    core = "processor\t: {}\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
    return (
        "".join(core.format(*indexed_part) for indexed_part in enumerate(parts))
        + "Model\t\t: A board\n"
    )


@pytest.mark.parametrize(
    ("text", "cores", "name"),
    [
        (make_cpuinfo("0xd0c", "0xd0c"), {0, 1}, "neoverse-n1"),
        (make_cpuinfo("0xd0b", "0xd05"), {0, 1}, "cortex-a76"),
        (make_cpuinfo("0xd0b", "0xd05"), {1}, "cortex-a55"),
        (make_cpuinfo("0xd05", "0xfff"), {0, 1}, ""),
        ("processor\t: 0\nvendor_id\t: AuthenticAMD\n", {0}, ""),
    ],
)
def test_cpu_is_identified_from_usable_cores(text, cores, name):
    assert identify_cpu(text, "aarch64", cores)[1] == name


def upload_if_missing(store, content):
    """Cache `content` in `store`, and return whether it had to be uploaded."""
    blob = wire_pb2.Blob(sha256=hashlib.sha256(content).digest(), size=len(content))
    if missing := store.reserve_space([], [blob, blob]):
        assert len(missing) == 1
        store.receive_cached_blob(blob, lambda: content)
    return bool(missing)


def test_cache_evicts_least_recently_used_blob(tmp_path):
    store = Store(tmp_path, max_bytes=2 * 4096)
    sent = [upload_if_missing(store, content) for content in (b"a", b"b", b"a", b"", b"a", b"b")]
    assert sent == [True, True, False, True, False, True]


def test_store_recreates_deleted_upload_directory(tmp_path):
    store = Store(tmp_path / "cache", 1 << 20)
    assert upload_if_missing(store, b"a")
    shutil.rmtree(tmp_path / "cache")
    assert upload_if_missing(store, b"a") and not upload_if_missing(store, b"a")


def test_clients_share_disk_limit_but_not_uploads(tmp_path):
    store = Store(tmp_path, max_bytes=2 * 4096)
    for client in ("first", "../second"):
        store.select_client(client)
        assert upload_if_missing(store, b"a") and not upload_if_missing(store, b"a")
    store.delete_client("../second")
    store.select_client("first")
    assert [upload_if_missing(store, content) for content in (b"b", b"a", b"b")] == [
        True,
        False,
        False,
    ]
    assert len(list(tmp_path.glob("0/cache/*/*"))) == 2


def test_startup_deletes_only_uploads_of_terminated_agents(tmp_path):
    for name in ("0/work/thesis", "1/work/upload", "1/cache/a/b", "2/cache/a/b"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for index in "12":
        (tmp_path / index / "loopwright-board.lock").touch()
    store = Store(tmp_path, 1 << 20)
    assert store.directory_index == 1 and (tmp_path / "0/work/thesis").exists()
    assert not list(tmp_path.glob("[12]/*/*"))
    assert upload_if_missing(store, b"a")
    assert Store(tmp_path, 1 << 20).directory_index == 2 and not upload_if_missing(store, b"a")


def test_missing_grpc_error_names_packages_to_install():
    script = "import sys; sys.modules['grpc'] = None; import loopwright_runtime.board.__main__ as m"
    command = [sys.executable, "-c", f"{script}; sys.exit(m.main())", "--tracker=-", "--key=k"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 2 and "pip install grpcio protobuf" in process.stderr
