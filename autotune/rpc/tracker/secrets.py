"""Create the tracker's tokens and certificate, and validate them before the tracker listens."""

import datetime
import os
import secrets
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from loopwright_runtime import UserError
from loopwright_runtime.wire.address import Address
from loopwright_runtime.wire.credentials import (
    BOARD,
    CERTIFICATE_FILE,
    CERTIFICATE_NAME,
    CLIENT,
    PRIVATE_KEY_FILE,
    Role,
    get_config_directory,
    read_file,
)

MIN_PUBLIC_TOKEN_LENGTH = 16


def load_tracker_tokens(address: Address) -> Mapping[Role, bytes]:
    """Return each role's token, from the environment or else from a file created on demand.

    Tokens have a minimum length unless `address` is a loopback address.
    """
    tokens = {}
    for role in (CLIENT, BOARD):
        if not role.in_environment:
            if not os.path.exists(role.file):
                _write_private_file(role.file, f"{secrets.token_hex(32)}\n".encode(), replace=False)
            _check_file_permissions(role.file)
        tokens[role] = role.read_token()
        if len(tokens[role]) < MIN_PUBLIC_TOKEN_LENGTH and not address.is_loopback:
            raise UserError(
                f"the token in {role.source} has {len(tokens[role])} characters and could be "
                f"guessed: use {MIN_PUBLIC_TOKEN_LENGTH} or more, or remove the token so that the "
                "tracker generates a new token"
            )
    if tokens[CLIENT] == tokens[BOARD]:
        raise UserError(
            f"{CLIENT.source} and {BOARD.source} contain the same token, so a board could act as "
            "a client: use distinct tokens"
        )
    return tokens


def load_tracker_identity(address: Address) -> tuple[bytes, bytes] | None:
    """Return the TLS private key and certificate, or None if a loopback `address` has none."""
    key, certificate = (
        get_config_directory() / PRIVATE_KEY_FILE,
        get_config_directory() / CERTIFICATE_FILE,
    )
    if not os.path.exists(key):
        if address.is_loopback:
            return None
        raise UserError(
            f"{address} is not a loopback address, so the tracker needs TLS: run `loopwright "
            f"certificate` first, and copy {certificate} to each board and client"
        )
    _check_file_permissions(key)
    hint = "Create a new certificate with `loopwright certificate --replace`"
    identity = read_file(key, "private key", hint), read_file(certificate, "certificate", hint)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise UserError(f"{key} is not the private key of {certificate}. {hint}") from None
    return identity


def make_certificate(replace: bool = False) -> Path:
    """Create the tracker's private key and self-signed certificate.

    Return the certificate's path. Existing files are an error unless `replace` is true.
    """
    key_path, path = (
        get_config_directory() / PRIVATE_KEY_FILE,
        get_config_directory() / CERTIFICATE_FILE,
    )
    if not replace and (os.path.exists(key_path) or os.path.exists(path)):
        raise UserError(
            f"a certificate already exists in {get_config_directory()}. Pass --replace to create "
            "a new certificate, and copy that file to every board and client"
        )
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # A board without a battery-backed clock boots with the date set to 1970.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _write_private_file(path, certificate.public_bytes(pem), replace=True)
    _write_private_file(key_path, private_key_pem, replace=True)
    return path


def _write_private_file(path: Path, content: bytes, replace: bool) -> None:
    """Write `content` to `path` atomically with mode 0600, overwriting only if `replace`."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            temporary_path.touch(0o600)
            temporary_path.write_bytes(content)
            with suppress(FileExistsError):
                (os.replace if replace else os.link)(temporary_path, path)
    except OSError as error:
        raise UserError(
            f"cannot write {str(path)!r}: {error.strerror}. Set XDG_CONFIG_HOME to another "
            "directory"
        ) from None


def _check_file_permissions(path: Path) -> None:
    if path.stat().st_mode & 0o077:
        raise UserError(f"other users can read or change {path}: run `chmod 600` on the file")
