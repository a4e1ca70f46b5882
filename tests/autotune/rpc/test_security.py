"""Tokens, TLS, version checks and invalid peers. Non-loopback addresses are never contacted."""

import json
import shutil
import socket
import stat
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from autotune import Remote
from autotune.rpc.client.jobs import JobRejectedError, JobRequest, Lease, Upload
from autotune.rpc.tracker import server
from autotune.rpc.tracker.secrets import load_tracker_tokens, make_certificate
from loopwright.cli import main
from loopwright_runtime import UserError
from loopwright_runtime.board.agent import describe_board
from loopwright_runtime.wire import calls
from loopwright_runtime.wire.address import Address
from loopwright_runtime.wire.calls import Connection
from loopwright_runtime.wire.credentials import BOARD, CLIENT
from loopwright_runtime.wire.wire_pb2 import Acquire, Request
from tests.support.autotune import samples
from tests.support.autotune.lab import KEY, TIMEOUT_SECONDS, list_child_pids
from tests.support.autotune.samples import measure_sample


def register_board(lab, **changes):
    board = describe_board(KEY)
    for field, value in changes.items():
        setattr(board, field, value)
    with closing(Connection(lab.address, BOARD)) as connection:
        connection.register_board(board).receive(TIMEOUT_SECONDS)


def acquire_lease(connection):
    stream = connection.request_lease(Acquire(key=KEY, client="test"))
    assert stream.receive(TIMEOUT_SECONDS).queued
    return Lease(stream, stream.receive(TIMEOUT_SECONDS).granted.board, set())


def test_tokens_are_distinct_and_owner_only(lab):
    assert CLIENT.read_token() != BOARD.read_token()
    assert stat.S_IMODE(lab.config_directory.stat().st_mode) == 0o700
    assert {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in lab.config_directory.iterdir()
    } == {
        "client.token": 0o600,
        "board.token": 0o600,
    }


def test_tokens_are_absent_from_logs_and_child_processes(lab):
    tokens = {role.variable: role.read_token().decode() for role in (CLIENT, BOARD)}
    board = lab.start_board(key="secret", env=tokens)
    with lab.open_remote("secret") as remote, remote.load(samples.make_library()):
        assert measure_sample(remote).status == "ok"
        children = list_child_pids(board)
        assert len(children) == 2
        visible_texts = [lab.get_output(), repr(remote), str(lab.list_boards("secret"))]
        visible_texts += [Path(f"/proc/{pid}/environ").read_text() for pid in children]
        visible_texts += [
            Path(f"/proc/{pid}/cmdline").read_text() for pid in (*children, board.pid)
        ]
    lab.kill_process(board)
    assert not any(token in text for token in tokens.values() for text in visible_texts)


def test_missing_token_error_names_file_and_variable(lab, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(UserError, match=r"client\.token.*LOOPWRIGHT_TOKEN"):
        lab.open_remote()
    assert "LOOPWRIGHT_BOARD_TOKEN" in lab.get_error_output(lab.start_board(wait=False))


def test_wrong_token_is_rejected_and_not_printed(lab, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", "n\N{LATIN SMALL LETTER O WITH DIAERESIS}t-the-one")
    with pytest.raises(UserError, match="refused the token in LOOPWRIGHT_TOKEN") as error:
        lab.open_remote()
    board = lab.start_board(wait=False, env={"LOOPWRIGHT_BOARD_TOKEN": "not-the-one"})
    assert "refused the token in LOOPWRIGHT_BOARD_TOKEN" in lab.get_error_output(board)
    assert "t-the-one" not in str(error.value) + lab.get_output()


def test_token_file_may_contain_bom_and_trailing_whitespace(lab, monkeypatch, tmp_path):
    (tmp_path / "loopwright").mkdir()
    (tmp_path / "loopwright/client.token").write_bytes(
        b"\xef\xbb\xbf" + CLIENT.read_token() + b" \r\n"
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    lab.open_remote().close()


def test_token_authorizes_only_its_own_role(lab):
    with closing(Connection(lab.address, BOARD)) as board:
        with pytest.raises(UserError, match="not match the client token"):
            board.list_boards()
        with pytest.raises(UserError, match="not match the client token"):
            acquire_lease(board)
    with closing(Connection(lab.address, CLIENT)) as client:
        for stream in (client.register_board(describe_board(KEY)), client.serve_lease("a lease")):
            with pytest.raises(UserError, match="not match the board token"):
                stream.receive(TIMEOUT_SECONDS)


def test_call_without_token_is_rejected(lab):
    channel = grpc.insecure_channel(lab.address, [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary(f"/{calls.SERVICE}/List")(b"", TIMEOUT_SECONDS)
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_version_mismatch_error_names_both_versions(lab, monkeypatch):
    tracker_versions = calls.VERSIONS
    monkeypatch.setattr(calls, "VERSIONS", "protocol 1 and library format 7")
    for attempt in (lab.open_remote, lambda: register_board(lab)):
        with pytest.raises(
            UserError, match=f"library format 7, but the tracker has {tracker_versions}"
        ):
            attempt()


def test_unknown_key_error_lists_known_keys(lab):
    with pytest.raises(UserError, match=r"key 'lba'\. The registered keys are 'lab'"):
        lab.open_remote("lba")


@pytest.mark.parametrize("listens", [False, True])
def test_unreachable_tracker_error_names_address(lab, monkeypatch, listens):
    monkeypatch.setattr(calls, "RESPONSE_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        if listens:
            unresponsive.listen()
        address = f"127.0.0.1:{unresponsive.getsockname()[1]}"
        with pytest.raises(UserError, match=f"cannot reach the tracker at {address}"):
            Remote(address, KEY).open()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cpu_id": "another"}, "not comparable, .* another --key"),
        ({"target": "llvm -mcpu=generic"}, "not comparable"),
        ({"target": "cuda"}, "unknown target 'cuda'"),
        ({"architecture": "armv7l"}, "64-bit"),
        ({"key": "a\x1b[2J"}, "printable"),
        ({"target": "x" * 2000}, "expected at most"),
    ],
)
def test_invalid_or_mismatched_board_is_rejected(lab, changes, message):
    with pytest.raises(UserError, match=message):
        register_board(lab, **changes)
    assert len(lab.list_boards()) == 1


def test_path_traversal_and_malformed_jobs_are_rejected(lab):
    trial, _ = samples.make_trial()
    escape = "../../../escaped"
    as_hash = Upload.from_memory([b"text"], escape.encode())
    as_blob = trial.to_json().replace(trial.inputs[0], escape)
    requests = {
        "identified by its SHA-256": JobRequest("trial", trial.to_json(), 1, [as_hash]),
        "not a trial": JobRequest("trial", as_blob, 1, []),
        "malformed": JobRequest("load", json.dumps({"timeout": 1, "library": escape}), 1, []),
    }
    with closing(Connection(lab.address, CLIENT)) as connection:
        lease = acquire_lease(connection)
        for message, request in requests.items():
            with pytest.raises(JobRejectedError, match=message):
                lease.run_job(request)
        lease.stream.send([Request(chunk=bytes(calls.MAX_MESSAGE_BYTES + 1))])
        with pytest.raises(UserError):
            lease.stream.receive(TIMEOUT_SECONDS)
    assert not list(lab.directory.parent.rglob("escaped"))
    with lab.open_remote() as remote:
        assert measure_sample(remote).status == "ok"


def test_port_in_use_raises_user_error(lab):
    with pytest.raises(UserError, match="port is in use"):
        server.run_tracker(lab.address)


def test_tls_on_loopback(empty_lab, tmp_path):
    lab = empty_lab
    shutil.copy(make_certificate(), tmp_path / "other.crt")
    with pytest.raises(UserError, match="--replace"):
        make_certificate()
    with pytest.raises(SystemExit, match="0"):
        main(["certificate", "--replace"])
    assert stat.S_IMODE((lab.config_directory / "tracker.key").stat().st_mode) == 0o600
    lab.wait_for_output(lab.start_tracker(), "with TLS")
    lab.start_board()
    with lab.open_remote() as remote:
        assert measure_sample(remote).status == "ok"

    with pytest.raises(UserError, match=r"does not present the certificate .*other\.crt"):
        lab.open_remote(certificate=tmp_path / "other.crt")
    board = lab.start_board(wait=False, env={"LOOPWRIGHT_CERTIFICATE": str(tmp_path / "other.crt")})
    assert "does not present the certificate" in lab.get_error_output(board)
    with pytest.raises(UserError, match="is not a certificate"):
        lab.open_remote(certificate=CLIENT.file)
    (lab.config_directory / "tracker.key").unlink()
    with pytest.raises(UserError, match="If the tracker uses TLS"):
        lab.open_remote()


def test_client_with_certificate_rejects_plaintext_tracker(lab, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        certificate = make_certificate()
    with pytest.raises(UserError, match="does not use TLS"):
        lab.open_remote(certificate=certificate)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "lab.invalid", "127.0.0.1.invalid"])
def test_non_loopback_address_requires_tls(empty_lab, monkeypatch, host):
    def fail_on_network_access(*arguments, **options):
        pytest.fail("a gRPC channel or server was created")

    for module, name in (
        (grpc, "insecure_channel"),
        (grpc, "secure_channel"),
        (grpc.aio, "server"),
    ):
        monkeypatch.setattr(module, name, fail_on_network_access)
    with pytest.raises(UserError, match="needs TLS: run `loopwright certificate`"):
        server.run_tracker(host)
    for role in (CLIENT, BOARD):
        monkeypatch.setenv(role.variable, role.name * 5)
        with pytest.raises(UserError, match="needs TLS"):
            Connection(host, role)


def test_tracker_rejects_weak_tokens(empty_lab, monkeypatch):
    loopback = Address.parse("localhost")
    assert load_tracker_tokens(loopback) == load_tracker_tokens(loopback)
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", BOARD.read_token().decode())
    with pytest.raises(UserError, match="same token"):
        load_tracker_tokens(loopback)
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", "short")
    with pytest.raises(UserError, match="could be guessed"):
        load_tracker_tokens(Address("0.0.0.0", 1))
    BOARD.file.chmod(0o644)
    with pytest.raises(UserError, match="chmod 600"):
        load_tracker_tokens(loopback)
