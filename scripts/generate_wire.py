"""Regenerate the Python code of loopwright_runtime/wire/wire.proto. It needs grpcio-tools."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO = Path("loopwright_runtime/wire/wire.proto")

# protoc makes its output reject any protobuf older than itself, which would raise the declared
# lower bound with each release of grpcio-tools. The rest works with any protobuf since 3.20.
VERSION_GUARD = re.compile(
    r"^from google.protobuf import runtime_version .*\n"
    r"|^_runtime_version\.ValidateProtobufRuntimeVersion\([^)]*\)\n"
    r"|^# Protobuf Python Version: .*\n",
    re.MULTILINE,
)


def generate_module(root: Path) -> Path:
    """Write the module and its type stubs under `root`, and return the module's path."""
    outputs = [f"--python_out={root}", f"--pyi_out={root}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, str(PROTO)]
    subprocess.run(protoc, cwd=ROOT, check=True)
    module = root / PROTO.with_name("wire_pb2.py")
    module.write_text(VERSION_GUARD.sub("", module.read_text()))
    return module


if __name__ == "__main__":
    generate_module(ROOT)
