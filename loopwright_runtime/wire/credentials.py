"""Locate and read the client token, the board token and the tracker's certificate."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from loopwright_runtime.errors import UserError
from loopwright_runtime.files import PathLike, expand_path
from loopwright_runtime.wire.address import Address

CERTIFICATE_FILE = "tracker.crt"
PRIVATE_KEY_FILE = "tracker.key"
# Peers pin one certificate and trust no CA, so its name need not match the tracker's address.
CERTIFICATE_NAME = "loopwright-tracker"
MAX_TOKEN_LENGTH = 1024


def get_config_directory() -> Path:
    """Return the directory that holds the tokens and certificates."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "loopwright")


@dataclass(frozen=True)
class Role:
    """A kind of peer, client or board. Each role has its own token."""

    name: str
    variable: str

    @property
    def file(self) -> Path:
        return get_config_directory() / f"{self.name}.token"

    @property
    def in_environment(self) -> bool:
        return bool(os.environ.get(self.variable, "").strip())

    @property
    def source(self) -> str:
        """The environment variable or file that `read_token` reads."""
        return self.variable if self.in_environment else str(self.file)

    def read_token(self) -> bytes:
        if self.in_environment:
            token = os.fsencode(os.environ[self.variable])
        else:
            token = read_file(
                self.file,
                f"{self.name} token",
                f"Copy {self.file.name} to that path from the tracker's machine, where "
                f"`loopwright tracker` creates the file, or set {self.variable} to the token",
            )
        token = token.removeprefix(b"\xef\xbb\xbf").strip()
        if not 0 < len(token) <= MAX_TOKEN_LENGTH:
            raise UserError(
                f"the {self.name} token in {self.source} must have 1 to {MAX_TOKEN_LENGTH} "
                f"characters, but has {len(token)}: copy the token again from the tracker's "
                "machine"
            )
        return token


CLIENT = Role("client", "LOOPWRIGHT_TOKEN")
BOARD = Role("board", "LOOPWRIGHT_BOARD_TOKEN")


def find_certificate(address: Address, explicit_path: PathLike | None = None) -> Path | None:
    """Return the path of the certificate that the tracker at `address` must present.

    `explicit_path` takes precedence. The result is None (no TLS) only for a loopback address.
    """
    explicit_path = explicit_path or os.environ.get("LOOPWRIGHT_CERTIFICATE")
    if explicit_path:
        return Path(expand_path(explicit_path))
    # A tracker on this machine uses TLS if it has a private key.
    if address.is_loopback and not os.path.exists(get_config_directory() / PRIVATE_KEY_FILE):
        return None
    return get_config_directory() / CERTIFICATE_FILE


def read_certificate(path: Path) -> bytes:
    hint = (
        "A tracker on a non-loopback address needs TLS: run `loopwright certificate` on its "
        f"machine, and copy {CERTIFICATE_FILE} to that path, or set LOOPWRIGHT_CERTIFICATE to the "
        "certificate's path"
    )
    text = read_file(path, "tracker's certificate", hint).removeprefix(b"\xef\xbb\xbf")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text.decode("ascii"))
    except (ssl.SSLError, ValueError):
        raise UserError(f"{str(path)!r} is not a certificate. {hint}") from None
    return text


def read_file(path: Path, description: str, hint: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        raise UserError(
            f"cannot read the {description} {str(path)!r}: {error.strerror}. {hint}"
        ) from None
