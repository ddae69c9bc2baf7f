"""JPEG files of ImageNet's usual size, and datasets that decode them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

FILES = 32


def make_photos(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for number in range(FILES):
        coarse = Image.fromarray(generator.integers(216, size=(24, 32, 3), dtype=np.uint8))
        grain = generator.integers(40, size=(375, 500, 1), dtype=np.uint8)
        pixels = np.array(coarse.resize((500, 375))).clip(0, 215) + grain
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)


class Photos(torch.utils.data.Dataset):
    """Decoded and resized to 224 x 224 x 3 bytes. Each file serves for several samples."""

    def __init__(self, folder: Path, length: int) -> None:
        self.folder, self.length = folder, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.folder / f"{index % FILES}.jpg") as image:
            resized = image.resize((224, 224), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)), index


class Crops(Photos):
    """Decoded, cropped and scaled to 3 x 224 x 224 floats. The index decides the crop."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left, top = index * 37 % 200, index * 11 % 75
        with Image.open(self.folder / f"{index % FILES}.jpg") as image:
            box = (left, top, left + 300, top + 300)
            crop = image.resize((224, 224), Image.Resampling.BILINEAR, box)
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255), index
