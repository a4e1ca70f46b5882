"""Format the fields of a kernel's description, for all reports."""

from collections.abc import Mapping
from typing import Any

MAX_LISTED_NODES = 3


def format_source_nodes(kernel: Mapping[str, Any]) -> str:
    names = kernel.get("sources") or kernel.get("operators") or [kernel.get("symbol", "unnamed")]
    more = f" and {len(names) - MAX_LISTED_NODES} more" if len(names) > MAX_LISTED_NODES else ""
    return ", ".join(names[:MAX_LISTED_NODES]) + more


def format_algorithm(kernel: Mapping[str, Any], knobs: bool = False) -> str:
    settings = [f"{key}={value}" for key, value in kernel.get("knobs", {}).items() if knobs]
    return " ".join([kernel.get("algorithm", ""), *settings])


def format_shape(kernel: Mapping[str, Any]) -> str:
    return "x".join(map(str, kernel.get("shape", ())))
