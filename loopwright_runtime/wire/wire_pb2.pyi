from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Board(_message.Message):
    __slots__ = ("key", "name", "instance", "architecture", "cpu_id", "cpu", "features", "cores", "runtime_version", "target", "holder", "lease_seconds")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    CPU_ID_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_VERSION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    key: str
    name: str
    instance: str
    architecture: str
    cpu_id: str
    cpu: str
    features: _containers.RepeatedScalarFieldContainer[str]
    cores: int
    runtime_version: str
    target: str
    holder: str
    lease_seconds: float
    def __init__(self, key: _Optional[str] = ..., name: _Optional[str] = ..., instance: _Optional[str] = ..., architecture: _Optional[str] = ..., cpu_id: _Optional[str] = ..., cpu: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., cores: _Optional[int] = ..., runtime_version: _Optional[str] = ..., target: _Optional[str] = ..., holder: _Optional[str] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("lease", "client", "client_has_left", "lease_seconds")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_HAS_LEFT_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    lease: str
    client: str
    client_has_left: bool
    lease_seconds: float
    def __init__(self, lease: _Optional[str] = ..., client: _Optional[str] = ..., client_has_left: _Optional[bool] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("boards", "waiting", "lease_seconds")
    class WaitingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BOARDS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    boards: _containers.RepeatedCompositeFieldContainer[Board]
    waiting: _containers.ScalarMap[str, int]
    lease_seconds: float
    def __init__(self, boards: _Optional[_Iterable[_Union[Board, _Mapping]]] = ..., waiting: _Optional[_Mapping[str, int]] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class Acquire(_message.Message):
    __slots__ = ("key", "client", "user")
    KEY_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    key: str
    client: str
    user: str
    def __init__(self, key: _Optional[str] = ..., client: _Optional[str] = ..., user: _Optional[str] = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ("sha256", "size")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    sha256: bytes
    size: int
    def __init__(self, sha256: _Optional[bytes] = ..., size: _Optional[int] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("call", "arguments", "attached", "cached", "offered")
    class OfferedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    CALL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    OFFERED_FIELD_NUMBER: _ClassVar[int]
    call: str
    arguments: str
    attached: _containers.RepeatedCompositeFieldContainer[Blob]
    cached: _containers.RepeatedCompositeFieldContainer[Blob]
    offered: _containers.ScalarMap[int, bytes]
    def __init__(self, call: _Optional[str] = ..., arguments: _Optional[str] = ..., attached: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ..., cached: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ..., offered: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Missing(_message.Message):
    __slots__ = ("cached",)
    CACHED_FIELD_NUMBER: _ClassVar[int]
    cached: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cached: _Optional[_Iterable[int]] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("result", "refusal")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    result: str
    refusal: str
    def __init__(self, result: _Optional[str] = ..., refusal: _Optional[str] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("board", "boards")
    BOARD_FIELD_NUMBER: _ClassVar[int]
    BOARDS_FIELD_NUMBER: _ClassVar[int]
    board: Board
    boards: int
    def __init__(self, board: _Optional[_Union[Board, _Mapping]] = ..., boards: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("acquire", "job", "chunk", "interrupt")
    ACQUIRE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    acquire: Acquire
    job: Job
    chunk: bytes
    interrupt: bool
    def __init__(self, acquire: _Optional[_Union[Acquire, _Mapping]] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., chunk: _Optional[bytes] = ..., interrupt: _Optional[bool] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("ready", "queued", "granted", "missing", "chunk", "done")
    READY_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    GRANTED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ready: str
    queued: bool
    granted: Grant
    missing: Missing
    chunk: bytes
    done: Done
    def __init__(self, ready: _Optional[str] = ..., queued: _Optional[bool] = ..., granted: _Optional[_Union[Grant, _Mapping]] = ..., missing: _Optional[_Union[Missing, _Mapping]] = ..., chunk: _Optional[bytes] = ..., done: _Optional[_Union[Done, _Mapping]] = ...) -> None: ...
