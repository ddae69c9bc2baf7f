from shmd_protos.v1 import shmd_pb2 as _shmd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescriptorRequest(_message.Message):
    __slots__ = ("hello", "redeem", "lend", "goodbye", "open", "reuse", "trim", "publish", "protect", "grow", "keep", "open_public", "shrink")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REDEEM_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    REUSE_FIELD_NUMBER: _ClassVar[int]
    TRIM_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    PROTECT_FIELD_NUMBER: _ClassVar[int]
    GROW_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    OPEN_PUBLIC_FIELD_NUMBER: _ClassVar[int]
    SHRINK_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    redeem: Redeem
    lend: Lend
    goodbye: Goodbye
    open: Open
    reuse: Reuse
    trim: Trim
    publish: _shmd_pb2.PublishRequest
    protect: Protect
    grow: Grow
    keep: Keep
    open_public: OpenPublic
    shrink: Shrink
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., redeem: _Optional[_Union[Redeem, _Mapping]] = ..., lend: _Optional[_Union[Lend, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., open: _Optional[_Union[Open, _Mapping]] = ..., reuse: _Optional[_Union[Reuse, _Mapping]] = ..., trim: _Optional[_Union[Trim, _Mapping]] = ..., publish: _Optional[_Union[_shmd_pb2.PublishRequest, _Mapping]] = ..., protect: _Optional[_Union[Protect, _Mapping]] = ..., grow: _Optional[_Union[Grow, _Mapping]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ..., open_public: _Optional[_Union[OpenPublic, _Mapping]] = ..., shrink: _Optional[_Union[Shrink, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("token", "description")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    token: str
    description: str
    def __init__(self, token: _Optional[str] = ..., description: _Optional[str] = ...) -> None: ...

class Redeem(_message.Message):
    __slots__ = ("segment", "ticket", "readonly", "mapped", "pin")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    READONLY_FIELD_NUMBER: _ClassVar[int]
    MAPPED_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    segment: int
    ticket: str
    readonly: bool
    mapped: bool
    pin: bool
    def __init__(self, segment: _Optional[int] = ..., ticket: _Optional[str] = ..., readonly: bool = ..., mapped: bool = ..., pin: bool = ...) -> None: ...

class Lend(_message.Message):
    __slots__ = ("segment", "ticket", "parent")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    segment: int
    ticket: str
    parent: int
    def __init__(self, segment: _Optional[int] = ..., ticket: _Optional[str] = ..., parent: _Optional[int] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Open(_message.Message):
    __slots__ = ("acquire", "readonly")
    ACQUIRE_FIELD_NUMBER: _ClassVar[int]
    READONLY_FIELD_NUMBER: _ClassVar[int]
    acquire: _shmd_pb2.AcquireRequest
    readonly: bool
    def __init__(self, acquire: _Optional[_Union[_shmd_pb2.AcquireRequest, _Mapping]] = ..., readonly: bool = ...) -> None: ...

class Reuse(_message.Message):
    __slots__ = ("spec",)
    SPEC_FIELD_NUMBER: _ClassVar[int]
    spec: _shmd_pb2.Spec
    def __init__(self, spec: _Optional[_Union[_shmd_pb2.Spec, _Mapping]] = ...) -> None: ...

class Trim(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Protect(_message.Message):
    __slots__ = ("segment", "unevictable")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    UNEVICTABLE_FIELD_NUMBER: _ClassVar[int]
    segment: int
    unevictable: bool
    def __init__(self, segment: _Optional[int] = ..., unevictable: bool = ...) -> None: ...

class Grow(_message.Message):
    __slots__ = ("segment", "charged", "cgroups")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CHARGED_FIELD_NUMBER: _ClassVar[int]
    CGROUPS_FIELD_NUMBER: _ClassVar[int]
    segment: int
    charged: int
    cgroups: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, segment: _Optional[int] = ..., charged: _Optional[int] = ..., cgroups: _Optional[_Iterable[int]] = ...) -> None: ...

class Shrink(_message.Message):
    __slots__ = ("cgroup", "wanted", "needed")
    CGROUP_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    cgroup: int
    wanted: int
    needed: int
    def __init__(self, cgroup: _Optional[int] = ..., wanted: _Optional[int] = ..., needed: _Optional[int] = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("segment", "seconds")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    segment: int
    seconds: float
    def __init__(self, segment: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class OpenPublic(_message.Message):
    __slots__ = ("files", "parameters", "name")
    FILES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    files: bytes
    parameters: str
    name: str
    def __init__(self, files: _Optional[bytes] = ..., parameters: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class DescriptorReply(_message.Message):
    __slots__ = ("code", "message", "welcome", "segment", "claimed", "published", "error", "eviction", "wants_file", "outdated", "shrunk")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EVICTION_FIELD_NUMBER: _ClassVar[int]
    WANTS_FILE_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    SHRUNK_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    welcome: Welcome
    segment: _shmd_pb2.Segment
    claimed: bool
    published: _shmd_pb2.PublishReply
    error: _shmd_pb2.ErrorFields
    eviction: _shmd_pb2.Eviction
    wants_file: bool
    outdated: bool
    shrunk: bool
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., segment: _Optional[_Union[_shmd_pb2.Segment, _Mapping]] = ..., claimed: bool = ..., published: _Optional[_Union[_shmd_pb2.PublishReply, _Mapping]] = ..., error: _Optional[_Union[_shmd_pb2.ErrorFields, _Mapping]] = ..., eviction: _Optional[_Union[_shmd_pb2.Eviction, _Mapping]] = ..., wants_file: bool = ..., outdated: bool = ..., shrunk: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("token", "presence", "pid", "reply_to", "secret")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    token: str
    presence: int
    pid: int
    reply_to: str
    secret: bytes
    def __init__(self, token: _Optional[str] = ..., presence: _Optional[int] = ..., pid: _Optional[int] = ..., reply_to: _Optional[str] = ..., secret: _Optional[bytes] = ...) -> None: ...
