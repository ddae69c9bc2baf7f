"""The file operations of `mounts.py`, for a URL, through fsspec.

A bucket's options may hold secrets. They go only to the writer, through its socket, and are struck
out of errors. So a process reaches only the URLs that it has itself been given.
"""

import contextlib
import errno
import functools
import hashlib
import mmap
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from shmd_client.checkpoints.errors import CheckpointError, Vanished
from shmd_client.process import greenlets, threads
from shmd_client.process.clock import Deadline
from shmd_protos.errors import InvalidRequest

T = TypeVar("T")

THREADS = 8
# For how long a failed request is tried again, before the bucket has first answered and after.
_PATIENCE_SECONDS = 5, 60
_READ_BYTES, _PART_BYTES, _MAX_PARTS, _PARTS_AT_ONCE = 8 << 20, 32 << 20, 9000, 4
_SERVER_OPTIONS = "endpoint_url", "account_name", "host", "port"

# By URL.
known: dict[str, "Bucket"] = {}
_opened: dict[object, tuple[Any, str]] = {}


def is_url(path: str) -> bool:
    return "://" in path


def of(path: str) -> "Bucket | None":
    urls = [url for url in list(known) if f"{path}/".startswith(f"{url}/")]
    return known[max(urls, key=len)] if urls else None


class Bucket:
    """A folder in one. Each method raises `CheckpointError` if it cannot tell."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.url, self._answered, self.cwd = url, False, os.getcwd()
        self._root = "/".join(url.split("/")[:3])
        try:
            import fsspec

            self._kind = fsspec.get_filesystem_class(url.partition("://")[0])
            # With this process's settings of fsspec, which the writer does not have.
            self._options = fsspec.config.apply_config(self._kind, dict(options or {}))
            self._settings = pickle.dumps((self._root, self._kind, self._options))
        except ImportError as error:
            raise InvalidRequest(f"{url} needs shmd[s3] or another package: {error}") from None
        except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
            raise InvalidRequest(f"cannot use {url} with these storage_options: {error}") from None
        self._is_s3 = hasattr(self._kind, "call_s3")
        # One URL means different buckets on different servers.
        server = repr([self._options.get(name) for name in _SERVER_OPTIONS])
        server = self._ask(lambda fs: fs.s3.meta.endpoint_url) if self._is_s3 else server
        self.volume, self._answered = hashlib.sha256(server.encode()).hexdigest()[:16], False

    def check(self) -> None:
        """fsspec raises the same error for a missing bucket as for an empty folder."""

        def look(fs: Any) -> None:
            try:
                fs.ls(self.url)
            except FileNotFoundError:
                with contextlib.suppress(PermissionError):  # a key for this folder alone
                    fs.info(self._root)

        try:
            self._ask(look)
        except FileNotFoundError:
            raise CheckpointError(errno.ENOENT, f"{self.url}: there is no such bucket") from None

    def exists(self, path: str) -> bool:
        """Some servers list a folder for a while after its last object has gone."""
        return bool(self._objects(path))

    def is_file(self, path: str) -> bool:
        return bool(self._info(path))

    def modified(self, path: str) -> int | None:
        moment = self._unless_missing(lambda fs: fs.modified(path))
        return int(moment.timestamp() * 1e9) if moment else None

    def names_in(self, path: str) -> list[str]:
        if path != self.url:
            names = [name.split("/")[1] for name in self._objects(path) if name]
        else:  # it may hold any number of objects
            listed = self._unless_missing(lambda fs: fs.ls(path, detail=False)) or ()
            names = [name.rstrip("/").rpartition("/")[2] for name in listed]
        return sorted(set(names) - {""})

    def tail(self, path: str, length: int) -> bytes:
        end = self._info(path).get("size", 0)
        span = {"start": max(end - length, 0), "end": end}
        return (end and self._unless_missing(lambda fs: fs.cat_file(path, **span))) or b""

    def read(self, path: str) -> bytes:
        """A small object, in one request. Nothing if there is none."""
        return self._unless_missing(lambda fs: fs.cat_file(path)) or b""

    def view(self, path: str) -> "Download":
        def fetch(start: int, end: int) -> bytes:
            content = self._unless_missing(lambda fs: fs.cat_file(path, start=start, end=end))
            # Asked again, so that no piece is from a successor.
            if content is None or self._info(path) != found:
                raise Vanished(f"{path} was deleted or replaced while it was read")
            return bytes(content)

        if not (found := self._info(path)):
            raise FileNotFoundError(errno.ENOENT, "it has gone", path)
        return Download(found["size"], fetch)

    def makedirs(self, path: str) -> None:
        """Object stores are asynchronous. They have no folders, and would make a bucket."""
        if not self._kind.async_impl:
            self._ask(lambda fs: fs.makedirs(path, exist_ok=True))

    def sync(self, path: str) -> None:
        pass

    def touch(self, path: str) -> None:
        self.write(path, b"")

    def write(self, path: str, content: bytes) -> None:
        self._ask(lambda fs: fs.pipe_file(path, content))

    def rename(self, source: str, target: str, or_if_full: bool = False) -> bool:
        return False

    def move(self, source: str, target: str) -> None:
        self._ask(lambda fs: fs.cp_file(source, target))

    def unlink(self, path: str) -> None:
        self._unless_missing(lambda fs: fs.rm_file(path))

    def rmtree(self, path: str) -> None:
        threads.for_each(self.unlink, [path + name for name in self._objects(path)], THREADS)

    def upload(
        self, path: str, size: int, pieces: Callable[[], Iterable[Any]], wanted: Callable[[], bool]
    ) -> None:
        """The object appears whole, and only if it is still `wanted`. `size` is a rough one."""
        length = max(_PART_BYTES, size // _MAX_PARTS)
        send = _send_in_parts if self._is_s3 and size > length else _send

        def attempt(fs: Any) -> bool:
            self.abort_uploads(path)  # of a writer that was killed, or that lost its server
            try:
                return wanted() and send(fs, path, pieces(), length, wanted)
            except FileNotFoundError as error:
                raise ConnectionError(f"the upload was dropped: {error}") from None

        if not self._ask(attempt):
            raise FileNotFoundError(errno.ENOENT, "it was given up", path)

    def abort_uploads(self, path: str) -> None:
        """To this file, or into this folder. Only S3 keeps unfinished ones for ever."""

        def abort(fs: Any) -> None:
            bucket, key, _ = fs.split_path(path)
            with contextlib.suppress(PermissionError):
                listed = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
                for upload in listed.get("Uploads", ()):
                    if f"{upload['Key']}/".startswith(f"{key}/"):
                        with contextlib.suppress(FileNotFoundError):
                            fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])

        if self._is_s3:
            self._unless_missing(abort)

    def _objects(self, path: str) -> list[str]:
        """What follows `path` in each one's name."""
        found = self._unless_missing(lambda fs: fs.find(path, detail=True)) or {}
        inside = self._open()[1].rstrip("/") + path.removeprefix(self._root)
        return [name.removeprefix(inside) for name in found if found[name]["type"] == "file"]

    def _info(self, path: str) -> dict[str, Any]:
        """Empty unless it is a file."""
        found = self._unless_missing(lambda fs: fs.info(path))
        return found if found and found["type"] == "file" else {}

    def _unless_missing(self, request: Callable[[Any], Any]) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self._ask(request)

    def _ask(self, request: Callable[[Any], T]) -> T:
        deadline = None
        while True:
            try:
                answer, self._answered = request(self._open()[0]), True
                return answer
            except (FileNotFoundError, CheckpointError):
                raise
            except Exception as error:  # each library has its own
                deadline = deadline or Deadline(_PATIENCE_SECONDS[self._answered])
                refused = isinstance(error, (PermissionError, TypeError, ValueError))
                if refused or deadline.expired:
                    why = re.sub(r"(?<=//)[^/]*@", "", f"{type(error).__name__}: {error}")
                    for secret in _secrets_in(self._options):
                        why = why.replace(secret, "...")
                    number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
                    raise CheckpointError(number, f"cannot reach {self.url} ({why})") from None
            greenlets.sleep(min(deadline.spent / 2 + 0.05, deadline.left, 5))

    def _open(self) -> tuple[Any, str]:
        """The file system, and its own name for the bucket."""
        import fsspec

        # Python's exit closes a file system's connections before the last step is written.
        key = (pid := os.getpid()), threading.main_thread().is_alive(), self._settings
        if key not in _opened:
            own = {"skip_instance_cache": True, "use_listings_cache": False}
            own |= {"loop": _loop(pid)} if self._kind.async_impl else {}
            _opened[key] = fsspec.url_to_fs(self._root, **self._options | own)
        return _opened[key]


class Download:
    """An object as memory, of which only what is sliced is fetched, and once."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._memory = memoryview(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE))[:size]
        self._fetch, self._fetched = fetch, set[int]()

    def __len__(self) -> int:
        return len(self._memory)

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, _ = span.indices(len(self))
        blocks = range(start - start % _READ_BYTES, stop, _READ_BYTES)
        if missing := [block for block in blocks if block not in self._fetched]:
            threads.for_each(self._get, missing, min(len(missing), THREADS))
        return self._memory[span]

    def _get(self, start: int) -> None:
        stop = min(start + _READ_BYTES, len(self))
        self._memory[start:stop] = self._fetch(start, stop)
        self._fetched.add(start)


def _send(
    fs: Any, path: str, pieces: Iterable[Any], length: int, wanted: Callable[[], bool]
) -> bool:
    file = fs.open(path, "wb", block_size=length)
    try:
        for piece in pieces:
            file.write(piece)
        if done := wanted():
            file.close()
        return done
    finally:
        if not file.closed:
            file.closed = True  # or its destructor would store what there is so far
            with contextlib.suppress(Exception):
                file.discard()


def _send_in_parts(
    fs: Any, path: str, pieces: Iterable[Any], length: int, wanted: Callable[[], bool]
) -> bool:
    """As `_send`, over several connections to S3. A file of s3fs's would use one."""
    bucket, key, _ = fs.split_path(path)
    call = functools.partial(fs.call_s3, Bucket=bucket, Key=key)
    call = functools.partial(call, UploadId=call("create_multipart_upload")["UploadId"])
    sent: list[Future[Any]] = []
    done = False
    try:
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            for number, body in enumerate(_in_blocks(pieces, length), 1):
                sent.append(pool.submit(call, "upload_part", PartNumber=number, Body=body))
                if number >= _PARTS_AT_ONCE:
                    sent[-_PARTS_AT_ONCE].result()
        tags = [{"PartNumber": n, "ETag": part.result()["ETag"]} for n, part in enumerate(sent, 1)]
        if wanted():
            call("complete_multipart_upload", MultipartUpload={"Parts": tags})
            done = True
        return done
    finally:
        if not done:
            with contextlib.suppress(Exception):
                call("abort_multipart_upload")


def _in_blocks(pieces: Iterable[Any], length: int) -> Iterator[bytearray]:
    """All but the last have that very length, as some servers demand."""
    block = bytearray()
    for piece in pieces:
        block += piece
        while len(block) > length:
            yield block[:length]
            del block[:length]
    yield block


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) > 3 and name != "endpoint_url":
            yield value


@functools.cache
def _loop(pid: int) -> Any:
    """fsspec's own looks hosts up through an executor, which refuses work while Python exits."""
    import asyncio

    class Loop(asyncio.SelectorEventLoop):
        def run_in_executor(self, _: Any, work: Any, *args: Any) -> Any:  # type: ignore[override]
            (future := self.create_future()).set_result(work(*args))
            return future

    loop = Loop()
    loop.set_exception_handler(lambda *_: None)  # it would complain of connections open at exit
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
