import re

import numpy as np
import PIL.Image
import torch

import shmd
from tests.harness.needs import need_library
from tests.harness.programs import ROOT


def test_the_guides_image_folder_gives_the_plain_datasets_batches(client, monkeypatch, tmp_path):
    need_library("torchvision", environment=".venv-cuda")
    monkeypatch.setenv("SHMD_ADDRESS", client.address)
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        (folder := tmp_path / "train" / ("cat", "dog")[number % 2]).mkdir(0o755, True, True)
        pixels = np.random.default_rng(number).integers(256, size=(60 + number, 80, 3), dtype="u1")
        PIL.Image.fromarray(pixels).save(folder / f"{number}.jpg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cache.md").read_text(), re.DOTALL)
    (program,) = (block for block in blocks if "ImageFolder" in block)
    exec(program, made := {"shmd": shmd})
    dataset, images = made["dataset"], made["images"]
    plain = type(images)("train", made["v2"].Compose([images.transform, made["augment"]]))

    def epochs(loader, source):
        torch.manual_seed(0)
        batches = loader(source, 3, shuffle=True, num_workers=1, multiprocessing_context="fork")
        return [list(batches) for _ in range(3)]

    found, expected = epochs(shmd.DataLoader, dataset), epochs(torch.utils.data.DataLoader, plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert dataset.classes == ["cat", "dog"] and dataset.cache.stats().hits >= 12
    dataset.cache.close()
