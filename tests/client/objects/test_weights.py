import io
import json
import os
import pickle
import signal
import struct
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file

import shmd
from shmd_client.objects.weights.source import DTYPES
from tests.harness.gpu import contexts, in_forked_child
from tests.harness.mappings import mapping_of
from tests.harness.memory import with_peak
from tests.harness.waiting import wait_for
from tests.harness.weights import bits_of, plainly, snapshot

MIB = 1 << 20


def every_kind(paired=False):
    """Each dtype, in sizes that would misalign their neighbours."""
    torch.manual_seed(0)
    tensors = {'odd "name" é': torch.randn(700, 1001), "round": torch.randn(64, 16)}
    for code, dtype in DTYPES.items():
        for shape in ((), (0, 3), (3,), (5, 7)):
            if code != "F4":
                tensors[f"{code}{shape}"] = (torch.rand(shape) * 100 + 1).to(dtype)
    if paired and "F4" in DTYPES:
        tensors["F4"] = torch.arange(15, dtype=torch.uint8).view(3, 5).view(DTYPES["F4"])
    return tensors


def get_bits(me, source, options=()):
    me.weights = me.client.weights(source, **dict(options))
    return bits_of(me.weights)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16, torch.float64])
def test_it_equals_load_file_and_to_and_is_itself_a_safetensors_file(daemon, rank, tmp_path, dtype):
    save_file(every_kind(paired=not dtype), path := tmp_path / "a.safetensors", {"by": "é"})
    expected = bits_of(plainly(path, dtype=dtype))
    assert rank().run(get_bits, path, {"dtype": dtype}) == expected
    client = daemon.client()
    weights = client.weights(path, dtype=dtype)
    assert (type(weights), bits_of(weights)) == (dict, expected)
    assert [len(info.holders) for info in client.list()] == [2]
    for tensor in weights.values():
        assert tensor.data_ptr() % (tensor.element_size() if tensor.nbytes % 64 else 64) == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    torch.save(weights["round"], saved := io.BytesIO())
    assert saved.tell() < 20_000

    lease = client._link.file_of(mapping_of(weights["round"]).segment.id)
    segment = f"/proc/self/fd/{lease.number}"
    assert sorted(bits_of(plainly(segment))) == sorted(expected)
    assert safetensors.safe_open(segment, "pt").metadata() == {"by": "é"}
    assert len(safetensors.deserialize(Path(segment).read_bytes())) == len(expected)
    lease.close()


def test_every_way_to_a_snapshot_gives_its_one_copy(daemon, rank, tmp_path):
    first, second = {"b": torch.randn(9), "c": torch.arange(3)}, {"a": torch.randn(5, 5)}
    folder, paths = snapshot(tmp_path, first, second)
    save_file({"a": torch.zeros(1)}, folder / "consolidated.safetensors")
    (tmp_path / "current").symlink_to(folder)
    ways = [folder, f"{folder}/", tmp_path / "current", folder / "model.safetensors.index.json"]
    ranks = [rank(env={"SHMD_NAMESPACE": f"job{n}"}) for n in range(len(ways))]
    for process, way in zip(ranks, ways, strict=True):
        process.start(get_bits, way)
    assert [process.result() for process in ranks] == [bits_of(plainly(*paths))] * len(ways)
    client = daemon.client()
    unchanged = client.weights(os.path.relpath(folder), dtype="float32")
    assert [len(info.holders) for info in client.list()] == [len(ways) + 1]
    assert list(unchanged) == ["c", "b", "a"]

    assert list(client.weights(paths[0])) == ["c", "b"]
    other, paths = snapshot(tmp_path, first, {"a": torch.ones(5, 5)}, revision="next")
    assert bits_of(client.weights(other)) == bits_of(plainly(*paths))


def test_writes_are_private_and_tensors_travel_by_reference(daemon, rank, tmp_path):
    save_file({"w": torch.ones(MIB)}, path := tmp_path / ("\n" + "ü" * 100))
    client = daemon.client()
    mine = client.weights(path)
    client.weights(path)["w"].zero_()
    assert mine["w"].min() == client.weights(path)["w"].min() == 1
    assert len(message := bytes(ForkingPickler.dumps(mine))) < 1000
    del mine
    assert rank().run(lambda me: pickle.loads(message)["w"].add_(1).sum().item()) == 2 * MIB
    daemon.wait_until_empty()


def test_files_that_change_get_a_new_copy(daemon, tmp_path):
    folder, paths = snapshot(tmp_path, {"a": torch.zeros(4)}, {"b": torch.zeros(4)})
    client = daemon.client()
    old = client.weights(folder, keep="forever")
    before = paths[1].stat()
    with paths[1].open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(struct.pack("<f", 7))
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (client.weights(folder)["b"][3], old["b"][3]) == (7, 0)
    del old
    daemon.wait_until_empty()


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


SIX_BITS = {"x": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}
DAMAGE = [
    (lambda data: data[:-1], "no whole safetensors file"),
    (lambda data: data + b"\0", "no whole safetensors file"),
    (lambda data: b"", "no whole safetensors file"),
    (lambda data: b"\xff" * 8 + data[8:], "no whole safetensors file"),
    (lambda data: data.replace(b'"F32"', b'"F33"'), "no whole safetensors file"),
    (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    (lambda data: data.replace(b'"b"', b'"a"'), "'a' is in both"),
    (lambda data: data.replace(b'"b"', b'"z"'), "'b' is in .* which lacks it"),
    (lambda data: with_header(SIX_BITS, b"abc"), "cannot hold"),
]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_bad_files_get_an_error_that_names_them_and_leave_nothing(daemon, tmp_path, dtype):
    def refused(source, kind, pattern, path):
        with pytest.raises(kind, match=pattern) as caught:
            daemon.client().weights(source, dtype=dtype, keep="forever")
        assert path.name in str(caught.value)
        assert daemon.client().list() == []

    folder, (_, shard) = snapshot(tmp_path, {"a": torch.zeros(4)}, {"b": torch.ones(4)})
    whole, index = shard.read_bytes(), folder / "model.safetensors.index.json"
    for change, pattern in DAMAGE:
        shard.write_bytes(change(whole))
        refused(folder, shmd.InvalidRequest, pattern, shard)
    shard.resolve().unlink()
    refused(folder, shmd.NotFound, "No such file", shard)
    shard.unlink()
    os.mkfifo(shard)
    refused(folder, shmd.InvalidRequest, "not a regular file", shard)
    shard.unlink()
    for text in ("", "[]", "{}", '{"weight_map": {}}', '{"weight_map": {"a": 1}}'):
        index.write_text(text)
        refused(folder, shmd.InvalidRequest, "no index of shards", index)
    index.unlink()
    refused(folder, shmd.NotFound, "but not their index", folder)
    refused(tmp_path, shmd.NotFound, "no .safetensors file", tmp_path)
    refused(tmp_path / "absent", shmd.NotFound, "No such file", tmp_path / "absent")
    for name in ("one", "two"):
        (tmp_path / f"{name}.safetensors").write_bytes(whole)
    refused(tmp_path, shmd.InvalidRequest, "Name one: one.safetensors, two", tmp_path)


def test_bad_arguments_and_no_room_are_refused(start_daemon, tmp_path):
    client = start_daemon("--capacity", "1MiB").client()
    save_file({"w": torch.ones(MIB)}, path := tmp_path / "model.safetensors")
    for source in (None, 3, "", "a\0b", b"bytes"):
        with pytest.raises(shmd.InvalidRequest, match="source is"):
            client.weights(source)
    for dtype in (torch.int8, "complex64", "nonsense", 3):
        with pytest.raises(shmd.InvalidRequest, match="dtype is None or one of"):
            client.weights(path, dtype=dtype)
    with pytest.raises(shmd.OutOfMemory, match=f"{path} needs 4.0 MiB"):
        client.weights(tmp_path)
    assert client.list() == []
    save_file({}, path)
    assert client.weights(path) == {}


def at_first_read(action):
    """A patch under which `action` runs just before this process first reads a tensor."""
    preadv, pending = os.preadv, [action]

    def read(*arguments):
        if pending:
            pending.pop()()
        return preadv(*arguments)

    return mock.patch("os.preadv", read)


@pytest.mark.parametrize("how", ["truncated", "overwritten", "replaced"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_file_that_changes_while_it_is_read_leaves_nothing(daemon, tmp_path, how, which):
    folder, paths = snapshot(tmp_path, {"a": torch.zeros(9999)}, {"b": torch.zeros(9999)})
    blob = paths[which].resolve()
    new = blob.read_bytes()[:-4] + b"abcd"
    (tmp_path / "new").write_bytes(new)
    change = {
        "truncated": lambda: os.truncate(blob, 100),
        "overwritten": lambda: blob.write_bytes(new),
        "replaced": lambda: (tmp_path / "new").replace(blob),
    }[how]
    with at_first_read(change), pytest.raises(shmd.InvalidRequest) as caught:
        daemon.client().weights(folder, keep="forever")
    assert f"{paths[which]} changed while" in str(caught.value)
    daemon.wait_until_empty()


def test_a_waiter_takes_over_from_a_reader_that_is_killed(daemon, rank, tmp_path):
    def stop_in_the_middle(me):
        with at_first_read(lambda: os.kill(os.getpid(), signal.SIGSTOP)):
            me.client.weights(path)

    save_file({"w": torch.randn(99)}, path := tmp_path / "model.safetensors")
    first = rank().start(stop_in_the_middle)
    wait_for(daemon.used)
    second = rank().start(get_bits, path)
    daemon.wait_for_waiters(1)
    first.kill()
    assert second.result() == bits_of(plainly(path))


def test_a_conversion_peaks_at_one_copy_even_in_a_child_forked_after_openmp(rank, tmp_path):
    def convert(client):
        assert with_peak(lambda: client.weights(path, dtype="bfloat16"))[1] < (48 + 32) * MIB

    def fork(me):
        torch.set_num_threads(2)
        torch.ones(MIB).to(torch.bfloat16)
        return in_forked_child(lambda: convert(me.client))

    save_file({"w": torch.ones(24 * MIB)}, path := tmp_path / "model.safetensors")
    assert rank().run(fork) == 0


@pytest.mark.cuda
def test_each_gpu_gets_a_copy_through_small_pinned_buffers(gpus, tmp_path):
    def first(me, device):
        with mock.patch("torch.empty", wraps=torch.empty) as empty:
            bits = get_bits(me, path, {"dtype": "float16", "device": device})
        pinned = [call.args[0] for call in empty.call_args_list if call.kwargs.get("pin_memory")]
        assert 0 < max(pinned) <= 2 * MIB
        assert {str(tensor.device) for tensor in me.weights.values()} == {device}
        assert {tensor.data_ptr() % 512 for tensor in me.weights.values()} == {0}
        assert contexts() == [torch.device(device).index]
        return bits

    def pinned(me):
        return get_bits(me, path, {"dtype": "float16", "pin": True}), me.weights[
            "round"
        ].is_pinned()

    gpus.need(2)
    save_file(every_kind() | {"large": torch.randn(5 * MIB)}, path := tmp_path / "a.safetensors")
    expected = bits_of(plainly(path, dtype=torch.float16))
    assert gpus.rank().run(first, "cuda:1") == expected
    assert gpus.rank().run(get_bits, path, {"dtype": "float16", "device": "cuda:1"}) == expected
    assert gpus.rank().run(pinned) == (expected, True)
    assert sorted(len(info.holders) for info in gpus.daemon.client().list()) == [1, 2]
