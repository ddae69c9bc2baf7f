"""The single files that the Lightning plug-in saves, without Lightning."""

import gc
import io
import os
import time
import weakref
import zipfile

import pytest
import torch

from shmd_client.checkpoints import disk
from shmd_client.checkpoints.files import Files


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_file_holds_what_torch_save_would_have_written(client, tmp_path):
    torch.save(torch.ones(3), inner := io.BytesIO())
    # More than ten, since torch 2.6 sorts the storages' keys as text.
    tensors = [torch.full((size,), size) for size in range(13)]
    others = [torch.eye(3).to_sparse(), torch.quantize_per_tensor(torch.eye(3), 1, 0, torch.qint8)]
    files, path = Files(client._link, history=1, keep=0, timeout=60), tmp_path / "x.ckpt"
    for saved in ([inner.getvalue()], [*tensors, tensors[5][2:], *others, inner.getvalue()]):
        files.save(saved, str(path))
        files.wait()
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        from_memory = files.load(str(path), weights_only=False)
        for loaded in (from_memory, torch.load(path, weights_only=False, mmap=True)):
            assert repr(loaded) == repr(saved)


def test_a_save_holds_no_tensor_until_the_next_collection(client, tmp_path, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    files, tensor = Files(client._link, history=1, keep=0, timeout=60), torch.ones(3)
    storage = weakref.ref(tensor.untyped_storage())
    files.save([tensor], str(tmp_path / "x.ckpt"))
    del tensor
    assert storage() is None
    files.close()


def test_a_file_of_release_0_3_is_placed_by_its_id_and_not_by_its_time(tmp_path):
    save = f"{time.time_ns():016x}{0:08x}"
    torch.save({}, path := tmp_path / f"{save}.ckpt")  # this names the archive's folder
    os.utime(path, (0, time.time() + 3600))
    assert disk.save_at(str(path)) == save


@pytest.mark.cuda
def test_a_folders_gpu_tensors_are_saved_as_the_libraries_save_them(gpus, folder):
    def job(me):
        import safetensors.torch

        from shmd_client.checkpoints import folders

        host = {
            "a": torch.arange(3, dtype=torch.uint8),
            "b": torch.arange(5.0),
            "c": torch.ones(()),
        }
        tensors = {name: tensor.cuda() for name, tensor in host.items()}
        with folders.shared().saving(str(folder), "step", 0, 1, rotates=False) as staged:
            os.mkdir(f"{staged}/step")
            safetensors.torch.save_file(tensors, f"{staged}/step/model.safetensors")
            torch.save(tensors, f"{staged}/step/optimizer.pt")
        assert (folder / "step/model.safetensors").read_bytes() == safetensors.torch.save(host)
        torch.testing.assert_close(torch.load(folder / "step/optimizer.pt", "cpu"), host)
        return len(me.client.list("/shmd.checkpoints/"))

    assert gpus.rank().run(job) == 2
