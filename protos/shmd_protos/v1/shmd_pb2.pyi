from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Spec(_message.Message):
    __slots__ = ("kind", "shape", "dtype", "pool", "nbytes", "parameters", "note", "sparse", "public", "bounds_at")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_AT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    pool: str
    nbytes: int
    parameters: str
    note: bytes
    sparse: int
    public: bytes
    bounds_at: int
    def __init__(self, kind: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., pool: _Optional[str] = ..., nbytes: _Optional[int] = ..., parameters: _Optional[str] = ..., note: _Optional[bytes] = ..., sparse: _Optional[int] = ..., public: _Optional[bytes] = ..., bounds_at: _Optional[int] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("id", "spec", "size", "name", "generation", "creator_pid", "creator_label", "charged", "variant")
    ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    CREATOR_PID_FIELD_NUMBER: _ClassVar[int]
    CREATOR_LABEL_FIELD_NUMBER: _ClassVar[int]
    CHARGED_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    id: int
    spec: Spec
    size: int
    name: str
    generation: int
    creator_pid: int
    creator_label: str
    charged: int
    variant: str
    def __init__(self, id: _Optional[int] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., size: _Optional[int] = ..., name: _Optional[str] = ..., generation: _Optional[int] = ..., creator_pid: _Optional[int] = ..., creator_label: _Optional[str] = ..., charged: _Optional[int] = ..., variant: _Optional[str] = ...) -> None: ...

class AcquireRequest(_message.Message):
    __slots__ = ("request_id", "name", "variant", "spec", "create", "keep", "wait", "wait_filling", "after", "generation", "parent", "zeros", "ask_first", "choosing", "refused", "any_variant", "seen")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FILLING_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    ASK_FIRST_FIELD_NUMBER: _ClassVar[int]
    CHOOSING_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    ANY_VARIANT_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    name: str
    variant: str
    spec: Spec
    create: bool
    keep: float
    wait: float
    wait_filling: float
    after: int
    generation: int
    parent: int
    zeros: bool
    ask_first: bool
    choosing: bool
    refused: _containers.RepeatedScalarFieldContainer[int]
    any_variant: bool
    seen: int
    def __init__(self, request_id: _Optional[str] = ..., name: _Optional[str] = ..., variant: _Optional[str] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., create: bool = ..., keep: _Optional[float] = ..., wait: _Optional[float] = ..., wait_filling: _Optional[float] = ..., after: _Optional[int] = ..., generation: _Optional[int] = ..., parent: _Optional[int] = ..., zeros: bool = ..., ask_first: bool = ..., choosing: bool = ..., refused: _Optional[_Iterable[int]] = ..., any_variant: bool = ..., seen: _Optional[int] = ...) -> None: ...

class Eviction(_message.Message):
    __slots__ = ("size", "freed", "freed_in")
    class FreedInEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SIZE_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    FREED_IN_FIELD_NUMBER: _ClassVar[int]
    size: int
    freed: int
    freed_in: _containers.ScalarMap[int, int]
    def __init__(self, size: _Optional[int] = ..., freed: _Optional[int] = ..., freed_in: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("segment", "ticket", "claimed", "recycled", "eviction")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    RECYCLED_FIELD_NUMBER: _ClassVar[int]
    EVICTION_FIELD_NUMBER: _ClassVar[int]
    segment: Segment
    ticket: str
    claimed: bool
    recycled: bool
    eviction: Eviction
    def __init__(self, segment: _Optional[_Union[Segment, _Mapping]] = ..., ticket: _Optional[str] = ..., claimed: bool = ..., recycled: bool = ..., eviction: _Optional[_Union[Eviction, _Mapping]] = ...) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("request_id", "spec", "recycle", "ask_first", "parent", "generation")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    RECYCLE_FIELD_NUMBER: _ClassVar[int]
    ASK_FIRST_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    spec: Spec
    recycle: bool
    ask_first: bool
    parent: int
    generation: int
    def __init__(self, request_id: _Optional[str] = ..., spec: _Optional[_Union[Spec, _Mapping]] = ..., recycle: bool = ..., ask_first: bool = ..., parent: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("reply_to", "acquire", "allocate", "readonly", "cgroups")
    REPLY_TO_FIELD_NUMBER: _ClassVar[int]
    ACQUIRE_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    READONLY_FIELD_NUMBER: _ClassVar[int]
    CGROUPS_FIELD_NUMBER: _ClassVar[int]
    reply_to: str
    acquire: AcquireRequest
    allocate: AllocateRequest
    readonly: bool
    cgroups: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, reply_to: _Optional[str] = ..., acquire: _Optional[_Union[AcquireRequest, _Mapping]] = ..., allocate: _Optional[_Union[AllocateRequest, _Mapping]] = ..., readonly: bool = ..., cgroups: _Optional[_Iterable[int]] = ...) -> None: ...

class SubmitReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("request_id", "segment", "claim", "parent", "generation", "history")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    segment: int
    claim: str
    parent: int
    generation: int
    history: int
    def __init__(self, request_id: _Optional[str] = ..., segment: _Optional[int] = ..., claim: _Optional[str] = ..., parent: _Optional[int] = ..., generation: _Optional[int] = ..., history: _Optional[int] = ...) -> None: ...

class PublishReply(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class RemoveRequest(_message.Message):
    __slots__ = ("request_id", "name", "abandon", "one", "missing_ok", "only_segment", "uid", "above")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    ONE_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    ONLY_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    ABOVE_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    name: str
    abandon: str
    one: NamedVersion
    missing_ok: bool
    only_segment: int
    uid: int
    above: int
    def __init__(self, request_id: _Optional[str] = ..., name: _Optional[str] = ..., abandon: _Optional[str] = ..., one: _Optional[_Union[NamedVersion, _Mapping]] = ..., missing_ok: bool = ..., only_segment: _Optional[int] = ..., uid: _Optional[int] = ..., above: _Optional[int] = ...) -> None: ...

class NamedVersion(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class RemoveReply(_message.Message):
    __slots__ = ("removed",)
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    removed: bool
    def __init__(self, removed: bool = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("prefix", "page_token")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_token: str
    def __init__(self, prefix: _Optional[str] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListReply(_message.Message):
    __slots__ = ("entries", "next_page_token")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    next_page_token: str
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("segment", "variant", "uid", "state", "holders", "expires", "keep", "tickets", "parent", "inode", "removed", "holder_labels", "unevictable")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    HOLDER_LABELS_FIELD_NUMBER: _ClassVar[int]
    UNEVICTABLE_FIELD_NUMBER: _ClassVar[int]
    segment: Segment
    variant: str
    uid: int
    state: str
    holders: _containers.RepeatedScalarFieldContainer[int]
    expires: float
    keep: float
    tickets: int
    parent: int
    inode: int
    removed: bool
    holder_labels: _containers.RepeatedScalarFieldContainer[str]
    unevictable: bool
    def __init__(self, segment: _Optional[_Union[Segment, _Mapping]] = ..., variant: _Optional[str] = ..., uid: _Optional[int] = ..., state: _Optional[str] = ..., holders: _Optional[_Iterable[int]] = ..., expires: _Optional[float] = ..., keep: _Optional[float] = ..., tickets: _Optional[int] = ..., parent: _Optional[int] = ..., inode: _Optional[int] = ..., removed: bool = ..., holder_labels: _Optional[_Iterable[str]] = ..., unevictable: bool = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("version", "pid", "pools", "clients", "waiters", "segments", "gpu_problems", "cuda_status")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    WAITERS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    GPU_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    CUDA_STATUS_FIELD_NUMBER: _ClassVar[int]
    version: str
    pid: int
    pools: _containers.RepeatedCompositeFieldContainer[Pool]
    clients: int
    waiters: int
    segments: int
    gpu_problems: _containers.RepeatedScalarFieldContainer[str]
    cuda_status: str
    def __init__(self, version: _Optional[str] = ..., pid: _Optional[int] = ..., pools: _Optional[_Iterable[_Union[Pool, _Mapping]]] = ..., clients: _Optional[int] = ..., waiters: _Optional[int] = ..., segments: _Optional[int] = ..., gpu_problems: _Optional[_Iterable[str]] = ..., cuda_status: _Optional[str] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("name", "device", "capacity", "used", "cached", "device_used", "contexts", "users")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_USED_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    capacity: int
    used: int
    cached: int
    device_used: int
    contexts: _containers.RepeatedCompositeFieldContainer[GpuContext]
    users: _containers.RepeatedCompositeFieldContainer[PoolUser]
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., capacity: _Optional[int] = ..., used: _Optional[int] = ..., cached: _Optional[int] = ..., device_used: _Optional[int] = ..., contexts: _Optional[_Iterable[_Union[GpuContext, _Mapping]]] = ..., users: _Optional[_Iterable[_Union[PoolUser, _Mapping]]] = ...) -> None: ...

class PoolUser(_message.Message):
    __slots__ = ("uid", "used", "quota")
    UID_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    uid: int
    used: int
    quota: int
    def __init__(self, uid: _Optional[int] = ..., used: _Optional[int] = ..., quota: _Optional[int] = ...) -> None: ...

class GpuContext(_message.Message):
    __slots__ = ("pid", "memory")
    PID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    pid: int
    memory: int
    def __init__(self, pid: _Optional[int] = ..., memory: _Optional[int] = ...) -> None: ...

class ErrorFields(_message.Message):
    __slots__ = ("limit", "allowed", "needed", "free", "shortage", "lacking")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    LACKING_FIELD_NUMBER: _ClassVar[int]
    limit: str
    allowed: float
    needed: int
    free: int
    shortage: str
    lacking: int
    def __init__(self, limit: _Optional[str] = ..., allowed: _Optional[float] = ..., needed: _Optional[int] = ..., free: _Optional[int] = ..., shortage: _Optional[str] = ..., lacking: _Optional[int] = ...) -> None: ...
