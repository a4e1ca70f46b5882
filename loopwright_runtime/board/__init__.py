"""The board agent: `python -m loopwright_runtime.board`. It also needs grpcio and protobuf."""
