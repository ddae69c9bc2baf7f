"""One copy of some weights for all users, tried with real uids."""

import ctypes
import errno
import fcntl
import gc
import mmap
import os
import pickle
import select
import shutil
import socket
import struct
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import shmd
from shmd_client.memory import segments
from shmd_client.memory.cpu import is_in_a_file
from shmd_protos import locks
from shmd_protos.public import digest_of, stamp_of
from shmd_protos.system import memfd
from shmd_protos.v1 import descriptors_pb2 as wire
from shmd_protos.v1 import shmd_pb2 as pb
from tests.cli.inside import run_here
from tests.harness.daemon import paused
from tests.harness.needs import need_root
from tests.harness.waiting import wait_for
from tests.harness.weights import bits_of, plainly, snapshot
from tests.harness.wire import Caller

ALICE, BOB, CAROL = 54321, 54322, 54323
MIB = 1 << 20


class Model:
    """Three shards that everyone can read."""

    def __init__(self, root):
        shards = [{f"w{n}": torch.randn(MIB // 4)} for n in range(3)]
        self.folder, self.paths = snapshot(root, *shards)
        for path in (root, *root.rglob("*")):
            path.chmod(0o755)

    @property
    def bits(self):
        return bits_of(plainly(*self.paths))

    @property
    def request(self):
        return wire.OpenPublic(files=digest_of(stamp_of(path.stat()) for path in self.paths))


@pytest.fixture
def model():
    need_root()
    root = Path(tempfile.mkdtemp(prefix="shmd-model-"))
    yield Model(root)
    shutil.rmtree(root)


@pytest.fixture
def preload(rank, model):
    """Runs the command as a user, and returns what it printed."""

    def run(daemon, *flags, uid=None):
        process = rank(daemon)
        _, out, err = process.run(run_here, ["preload", str(model.folder), *flags], uid)
        process.exit()
        return out + err

    return run


def hold(me, folder, dtype=None):
    me.weights = me.client.weights(folder, dtype=dtype)
    return bits_of(me.weights)


def regain_proc_files(me):
    """A user's own program has them, but setuid clears PR_SET_DUMPABLE."""
    ctypes.CDLL(None).prctl(4, 1)


def open_by_hand(caller, request, files):
    reply = caller.call(open_public=request)
    for file in files:
        assert reply.wants_file
        reply = caller.call(file, open_public=request)
    return reply


def lease_and_memory(me, paths, request):
    me.caller = Caller(me.client.address)
    assert open_by_hand(me.caller, request, [os.open(p, os.O_RDONLY) for p in paths]).segment.id
    return me.caller.descriptors[-2:]


def test_all_users_hold_the_publishers_one_copy_through_restarts(
    start_daemon, rank, model, preload
):
    def holders():
        (info,) = root.list()
        return info.holders

    config = f'publishers = [{ALICE}]\n[users.{BOB}]\nquota = "4KiB"'
    daemon = start_daemon(config=config)
    root = daemon.client()
    assert "public, kept forever" in preload(daemon, "--public", uid=ALICE)
    size = daemon.used()
    readers = [rank(daemon, uid=uid) for uid in (ALICE, BOB, BOB, CAROL, 0)]
    assert [reader.run(hold, model.folder) for reader in readers] == [model.bits] * 5
    pids = sorted(reader.pid for reader in readers)
    for how in ("kill", "reload"):
        daemon.replace_server(how)
        assert (holders(), daemon.used()) == (pids, size)
        assert daemon.metric("shmd_user_used_bytes", user=str(ALICE)) == size
        assert daemon.metric("shmd_saved_bytes") == 4 * size
        assert root._link.status().segments == 1
    assert readers[0].run(lambda me: me.client.list()[0].holders) == pids
    assert readers[1].run(lambda me: me.client.list()) == []

    readers[1].run(regain_proc_files)
    message = readers[1].run(lambda me: bytes(ForkingPickler.dumps(me.weights)))
    assert len(message) < 2000
    with pytest.raises(shmd.NotFound):
        readers[3].run(lambda me: pickle.loads(message))
    for reader in readers:
        reader.kill()
    wait_for(lambda: holders() == [])
    late = rank(daemon, uid=BOB)
    late.run(lambda me: setattr(me, "weights", pickle.loads(message)))
    assert holders() == [late.pid]

    name = root.list()[0].name
    with pytest.raises(shmd.NotFound):
        late.run(lambda me: me.client.remove(name))
    with pytest.raises(shmd.PermissionDenied):
        late.run(lambda me: me.client._link.remove(name, uid=ALICE))
    rank(daemon, uid=ALICE).run(lambda me: me.client.remove(name))
    daemon.replace_server()
    assert (late.run(lambda me: bits_of(me.weights)), daemon.used()) == (model.bits, size)
    with pytest.raises(shmd.OutOfMemory, match="your quota"):  # for a copy of his own
        rank(daemon, uid=BOB).run(hold, model.folder)
    late.kill()
    daemon.wait_until_empty()


def test_only_root_and_publishers_publish_and_within_their_quota(
    start_daemon, rank, model, preload
):
    def allocate(me, **fields):
        spec = pb.Spec(**{"kind": "weights", "pool": "cpu", "nbytes": 1, "public": files} | fields)
        segments.allocate(me.client._link, spec)

    files = model.request.files
    daemon = start_daemon(config=f'publishers = ["{ALICE}"]\n[users.{ALICE}]\nquota = "2MiB"')
    bob = rank(daemon, uid=BOB)
    assert "only root, and the users in" in preload(daemon, "--public", uid=BOB)
    with pytest.raises(shmd.PermissionDenied):
        bob.run(allocate)
    assert "a GPU cannot stop" in preload(daemon, "--public", "--device", "cuda:0")
    with pytest.raises(shmd.InvalidRequest, match="in the cpu pool"):
        rank(daemon).run(lambda me: allocate(me, sparse=1))
    assert "your quota" in preload(daemon, "--public", uid=ALICE)
    daemon.wait_until_empty()

    preload(daemon, "--public", "--dtype", "bfloat16", uid=ALICE)
    assert "as a public copy" in preload(daemon, "--dtype", "bfloat16", uid=BOB)
    daemon.config.write_text("")
    daemon.replace_server("reload")
    bob.run(hold, model.folder, "bfloat16")
    assert sorted(info.uid for info in daemon.client().list()) == [ALICE, BOB]
    assert daemon.run("rm", "--prefix", "/").returncode == 0
    bob.kill()
    daemon.wait_until_empty()


def test_a_copy_that_is_not_sealed_is_never_served(daemon, rank, model):
    def publish_unsealed(me):
        spec = pb.Spec(kind="weights", pool="cpu", nbytes=1, public=request.files)
        wanted = pb.AcquireRequest(name="/x", spec=spec, create=True)
        me.mapping = segments.obtain(me.client._link, wanted)

    request = model.request
    rank().run(publish_unsealed)
    with Caller(daemon.address) as caller:
        assert not caller.call(open_public=request).wants_file


def test_only_a_user_who_can_read_every_file_gets_it(daemon, rank, model, preload):
    def by_hand(me):
        first, second = (os.open(path, os.O_RDONLY) for path in paths[:2])
        with tempfile.NamedTemporaryFile() as own:
            own.truncate(status.st_size)
            os.utime(own.name, ns=(status.st_atime_ns, status.st_mtime_ns))
            for last in (
                [os.open(paths[2], os.O_PATH)],
                [os.open(paths[2], os.O_WRONLY)],
                [os.open(paths[2].parent, os.O_RDONLY)],
                [os.open(own.name, os.O_RDONLY)],
                [second],
                [],
            ):
                with Caller(me.client.address) as caller:
                    reply = open_by_hand(caller, request, [first, second, *last])
                    assert (reply.wants_file, len(caller.descriptors)) == (True, 2)
        with Caller(me.client.address) as caller:
            assert caller.call(redeem=wire.Redeem(segment=info.id, readonly=True)).code
            wanted = pb.AcquireRequest(name=info.name, variant=info.version)
            caller.call(open=wire.Open(acquire=wanted, readonly=True))
            assert len(caller.descriptors) == 2

    paths = model.paths
    os.chown(paths[2], ALICE, ALICE)
    paths[2].chmod(0o602)
    request, status = model.request, paths[2].stat()
    preload(daemon, "--public")
    (info,) = daemon.client().list()
    bob = rank(uid=BOB)
    assert rank(uid=ALICE).run(hold, model.folder) == model.bits
    with pytest.raises(shmd.PermissionDenied, match=f"cannot read {paths[2]}"):
        bob.run(hold, model.folder)
    bob.run(by_hand)
    assert len(daemon.client().list()) == 1
    opened = [os.path.realpath(link) for link in Path(f"/proc/{daemon.server_pid}/fd").iterdir()]
    assert not [path for path in opened if "shmd-model-" in path]


def test_a_copy_of_changed_files_is_not_served_and_preload_replaces_it(
    daemon, rank, model, preload
):
    def by_hand(me, paths):
        with Caller(me.client.address) as caller:
            return open_by_hand(caller, old, [os.open(p, os.O_RDONLY) for p in paths]).segment.id

    def hold_own(me, folder):
        with pytest.warns(shmd.StaleWarning, match="changed since its public copy") as caught:
            bits = hold(me, folder)
        assert [warning.filename for warning in caught] == [hold.__code__.co_filename]
        return bits

    preload(daemon, "--public")
    old, before = model.request, model.paths[1].stat()
    with model.paths[1].open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"abcd")
    os.utime(model.paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    bob = rank(uid=BOB)
    assert bob.run(by_hand, model.paths) == 0
    assert bob.run(hold_own, model.folder) == model.bits
    bob.exit()
    preload(daemon, "--public")
    model.paths[0].chmod(0o444)
    bob = rank(uid=BOB)
    assert bob.run(hold_own, model.folder) == model.bits
    bob.exit()
    preload(daemon, "--public")
    assert rank(uid=CAROL).run(hold, model.folder) == model.bits
    wait_for(lambda: [info.uid for info in daemon.client().list()] == [0])


@pytest.mark.cuda
def test_pinning_takes_the_public_copy_where_the_driver_can(gpus, model, preload):
    def pin(me, folder, able):
        from shmd_client.memory.cuda import pinning

        able = able and pinning.can_be_read_only()
        with mock.patch.object(pinning, "can_be_read_only", lambda: able):
            me.weights = me.client.weights(folder, pin=True)
        gc.collect()
        assert all(t.is_pinned() and is_in_a_file(t.data_ptr()) for t in me.weights.values())
        return able, bits_of({name: t.cuda() for name, t in me.weights.items()})

    preload(gpus.daemon, "--public")
    for wanted in (True, False):
        reader = gpus.rank()
        able, bits = reader.run(pin, model.folder, wanted)
        (held,) = [info for info in gpus.daemon.client().list() if reader.pid in info.holders]
        assert (bits, held.version) == (model.bits, "public" * able)


def try_to_write(me, paths, request):
    """Each way that a reader might, through each descriptor that it can get."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result):
        if result:
            raise OSError(ctypes.get_errno(), "")

    def protect(file):
        libc.mmap.restype = ctypes.c_void_p
        address = libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_long())
        check(libc.mprotect(ctypes.c_void_p(address), 4096, mmap.PROT_READ | mmap.PROT_WRITE))

    def through_proc_mem(file):
        address = libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_long())
        os.pwrite(os.open("/proc/self/mem", os.O_RDWR), b"x", address)

    ways = {
        "write": lambda file: os.pwrite(file, b"x", 0),
        "sendfile": lambda file: os.sendfile(file, os.open(paths[0], os.O_RDONLY), 0, 9),
        "map": lambda file: mmap.mmap(file, 4096, mmap.MAP_SHARED, mmap.PROT_WRITE),
        "mprotect": protect,
        "/proc/self/mem": through_proc_mem,
        "punch": lambda file: check(libc.fallocate(file, 3, ctypes.c_long(), ctypes.c_long(MIB))),
        "grow": lambda file: os.posix_fallocate(file, 0, 9 * MIB),
        "truncate": lambda file: os.ftruncate(file, 0),
        "madvise": lambda file: mmap.mmap(file, 0, prot=mmap.PROT_READ).madvise(mmap.MADV_REMOVE),
        "open to truncate": lambda file: os.open(f"/proc/self/fd/{file}", os.O_RDWR | os.O_TRUNC),
        "seal": lambda file: fcntl.fcntl(file, memfd.F_ADD_SEALS, memfd.SEAL_WRITE),
    }
    regain_proc_files(me)
    files = [memory := lease_and_memory(me, paths, request)[1]]
    if os.geteuid():
        with pytest.raises(PermissionError):
            os.fchmod(memory, 0o666)
        with pytest.raises(PermissionError):
            os.open(f"/proc/self/fd/{memory}", os.O_RDWR)
    else:
        files.append(os.open(f"/proc/self/fd/{memory}", os.O_RDWR))
    for file in files:
        for name, way in ways.items():
            with pytest.raises(OSError) as refusal:
                way(file)
            refused = (errno.EPERM, errno.EACCES, errno.EBADF, errno.EINVAL, errno.EIO)
            assert refusal.value.errno in refused, name
    return bits_of(safetensors.torch.load_file(f"/proc/self/fd/{memory}"))


def test_no_reader_can_write_to_it_not_even_root(daemon, rank, model, preload):
    preload(daemon, "--public")
    carol = rank(uid=CAROL)
    carol.run(hold, model.folder)
    for uid in (BOB, 0):
        reader = rank(uid=uid)
        reader.run(lambda me, folder: me.client.weights(folder)["w0"].zero_().shape, model.folder)
        assert reader.run(try_to_write, model.paths, model.request) == model.bits
    assert carol.run(lambda me: bits_of(me.weights)) == model.bits
    assert len(daemon.client().list()) == 1


def test_a_readers_locks_do_not_disturb_other_readers_leases(daemon, rank, model, preload):
    def lock_all_keys(me, paths, request):
        locks.lock(lease_and_memory(me, paths, request)[1], 0, locks.END_OF_KEYS)

    def holders():
        return sorted(next(daemon.client()._link.entries()).holders)

    preload(daemon, "--public", "--keep", "1h")
    bob, first, second = rank(uid=BOB), rank(uid=CAROL), rank(uid=CAROL)
    bob.run(lock_all_keys, model.paths, model.request)
    first.run(hold, model.folder)
    second.run(hold, model.folder)
    first.kill()
    wait_for(lambda: holders() == sorted([bob.pid, second.pid]))
    daemon.replace_server()
    assert set(holders()) - {os.getpid()} == {bob.pid, second.pid}
    bob.kill()
    wait_for(lambda: holders() == [second.pid])
    assert daemon.client().list()[0].expires is None
    second.kill()
    assert 3500 < wait_for(lambda: daemon.client().list()[0].expires) <= 3600


def test_a_descriptor_that_is_slow_to_close_delays_no_other_user(daemon, rank, model, preload):
    """A socket that lingers stands for a file on a mount that hangs."""
    preload(daemon, "--public")
    bob = rank(uid=BOB)
    with socket.create_server(("127.0.0.1", 0)) as listener, Caller(daemon.address) as caller:
        assert caller.call(open_public=model.request).wants_file
        with paused(daemon.server_pid), socket.create_connection(listener.getsockname()) as slow:
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 60))
            slow.send(bytes(64 * MIB), socket.MSG_DONTWAIT)
            caller.send(slow.fileno(), open_public=model.request)
        assert bob.run(hold, model.folder) == model.bits
        assert not select.select([caller.socket], [], [], 0)[0]
        listener.accept()[0].close()
        assert caller.receive().wants_file
