"""A tracker's address."""

import ipaddress
import re
from dataclasses import dataclass

from loopwright_runtime.errors import UserError

DEFAULT_PORT = 9190
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_ADDRESS_PATTERN = re.compile(
    r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_][a-z0-9_.-]{0,252}))(?::([0-9]{1,5}))?"
)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(text: object) -> "Address":
        """Parse `text` as HOST or HOST:PORT, with an IPv6 host in brackets."""
        match = _ADDRESS_PATTERN.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not match or int(match[3] or 0) > 65535:
            raise UserError(
                f"{text!r} is not a tracker's address: write HOST:PORT, such as {DEFAULT_ADDRESS} "
                f"or [::1]:{DEFAULT_PORT}"
            )
        host = match[1] or match[2]
        # Tokens are unencrypted on loopback, so "localhost" must not depend on a DNS resolver.
        return Address("127.0.0.1" if host == "localhost" else host, int(match[3] or DEFAULT_PORT))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
