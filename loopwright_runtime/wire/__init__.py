"""Messages, addresses, credentials and gRPC calls for boards, clients and the tracker."""

import os

from loopwright_runtime.errors import UserError

# gRPC reads this on import. Otherwise it would print failures that are raised here as errors.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

try:
    import google.protobuf  # noqa: F401
    import grpc  # noqa: F401
except ModuleNotFoundError:
    raise UserError("a board needs gRPC: run `pip install grpcio protobuf`") from None
