from shmd_protos.v1 import shmd_pb2 as _shmd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("format", "uid", "presence", "client", "segment", "claim", "ticket", "receipt")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    format: int
    uid: int
    presence: PresenceRecord
    client: ClientRecord
    segment: SegmentRecord
    claim: ClaimRecord
    ticket: TicketRecord
    receipt: ReceiptRecord
    def __init__(self, format: _Optional[int] = ..., uid: _Optional[int] = ..., presence: _Optional[_Union[PresenceRecord, _Mapping]] = ..., client: _Optional[_Union[ClientRecord, _Mapping]] = ..., segment: _Optional[_Union[SegmentRecord, _Mapping]] = ..., claim: _Optional[_Union[ClaimRecord, _Mapping]] = ..., ticket: _Optional[_Union[TicketRecord, _Mapping]] = ..., receipt: _Optional[_Union[ReceiptRecord, _Mapping]] = ...) -> None: ...

class PresenceRecord(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClientRecord(_message.Message):
    __slots__ = ("key", "token", "said_goodbye", "description")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SAID_GOODBYE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    key: int
    token: str
    said_goodbye: bool
    description: str
    def __init__(self, key: _Optional[int] = ..., token: _Optional[str] = ..., said_goodbye: bool = ..., description: _Optional[str] = ...) -> None: ...

class SegmentRecord(_message.Message):
    __slots__ = ("segment", "variant", "keep", "idle_since", "parent", "unnamed", "creator", "unevictable", "cgroups", "condemned", "condemned_with", "copy", "stands_for")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    IDLE_SINCE_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    UNNAMED_FIELD_NUMBER: _ClassVar[int]
    CREATOR_FIELD_NUMBER: _ClassVar[int]
    UNEVICTABLE_FIELD_NUMBER: _ClassVar[int]
    CGROUPS_FIELD_NUMBER: _ClassVar[int]
    CONDEMNED_FIELD_NUMBER: _ClassVar[int]
    CONDEMNED_WITH_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    STANDS_FOR_FIELD_NUMBER: _ClassVar[int]
    segment: _shmd_pb2.Segment
    variant: str
    keep: float
    idle_since: float
    parent: int
    unnamed: str
    creator: int
    unevictable: bool
    cgroups: _containers.RepeatedScalarFieldContainer[int]
    condemned: str
    condemned_with: _containers.RepeatedScalarFieldContainer[int]
    copy: int
    stands_for: int
    def __init__(self, segment: _Optional[_Union[_shmd_pb2.Segment, _Mapping]] = ..., variant: _Optional[str] = ..., keep: _Optional[float] = ..., idle_since: _Optional[float] = ..., parent: _Optional[int] = ..., unnamed: _Optional[str] = ..., creator: _Optional[int] = ..., unevictable: bool = ..., cgroups: _Optional[_Iterable[int]] = ..., condemned: _Optional[str] = ..., condemned_with: _Optional[_Iterable[int]] = ..., copy: _Optional[int] = ..., stands_for: _Optional[int] = ...) -> None: ...

class ClaimRecord(_message.Message):
    __slots__ = ("id", "client", "name", "variant", "spec", "keep", "segment", "copy")
    ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    id: str
    client: int
    name: str
    variant: str
    spec: _shmd_pb2.Spec
    keep: float
    segment: int
    copy: int
    def __init__(self, id: _Optional[str] = ..., client: _Optional[int] = ..., name: _Optional[str] = ..., variant: _Optional[str] = ..., spec: _Optional[_Union[_shmd_pb2.Spec, _Mapping]] = ..., keep: _Optional[float] = ..., segment: _Optional[int] = ..., copy: _Optional[int] = ...) -> None: ...

class TicketRecord(_message.Message):
    __slots__ = ("id", "segment", "client", "lent", "parent", "expires")
    ID_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    id: str
    segment: int
    client: int
    lent: bool
    parent: int
    expires: float
    def __init__(self, id: _Optional[str] = ..., segment: _Optional[int] = ..., client: _Optional[int] = ..., lent: bool = ..., parent: _Optional[int] = ..., expires: _Optional[float] = ...) -> None: ...

class ReceiptRecord(_message.Message):
    __slots__ = ("id", "client", "result")
    ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    id: str
    client: int
    result: int
    def __init__(self, id: _Optional[str] = ..., client: _Optional[int] = ..., result: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("changes", "more", "alive")
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    more: bool
    alive: bool
    def __init__(self, changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., more: bool = ..., alive: bool = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("key", "record", "descriptors")
    KEY_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    record: bytes
    descriptors: int
    def __init__(self, key: _Optional[bytes] = ..., record: _Optional[bytes] = ..., descriptors: _Optional[int] = ...) -> None: ...
