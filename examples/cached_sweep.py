"""A sweep of two learning rates, run as two jobs that decode one image folder once between them.

python examples/cached_sweep.py [FOLDER]

FOLDER has a subfolder of images for each class. Without one, this makes some. It needs Pillow.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import shmd

SIDE, CROP, EPOCHS = 64, 56, 3


class ImageFolder(torch.utils.data.Dataset):
    """The part that is slow, and the same in every epoch: read, decode and resize."""

    def __init__(self, folder: Path) -> None:
        # Sorted, since index 7 must be the same image in every job.
        files = sorted(folder.glob("[!.]*/[!.]*"))
        self.files = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
        self.classes = sorted({file.parent.name for file in self.files})
        if not self.files:
            sys.exit(f"{folder} has no subfolder with JPEG or PNG files")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.files[index]) as image:
            pixels = np.array(image.convert("RGB").resize((SIDE, SIDE)))
        # As bytes, which take a quarter of the room of floats.
        return torch.from_numpy(pixels), self.classes.index(self.files[index].parent.name)


def augment(sample: tuple[torch.Tensor, int]) -> tuple[torch.Tensor, int]:
    """The part that is random, and so must run on every read."""
    pixels, label = sample
    top, left = torch.randint(SIDE - CROP + 1, (2,)).tolist()
    return pixels[top : top + CROP, left : left + CROP].permute(2, 0, 1) / 255 - 0.5, label


def cached(folder: Path) -> shmd.CachedDataset:
    # A name that starts with a slash is the same in every job.
    name = f"/decoded{folder.resolve()}"
    return shmd.CachedDataset(ImageFolder(folder), name, "8GiB", transform=augment)


def job(folder: Path, rate: float) -> None:
    dataset = cached(folder)
    loader = shmd.DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2)
    model = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(12, len(dataset.dataset.classes)),
    )
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(EPOCHS):
        total = 0.0
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
    print(f"learning rate {rate}: loss {total / len(loader):.3f}")


def sweep(folder: Path) -> None:
    # Held here, so that it lasts from the first job to the last. Without such a parent, pass keep=.
    cache = cached(folder).cache
    command = [sys.executable, __file__, str(folder.resolve()), "--rate"]
    jobs = [subprocess.Popen([*command, rate]) for rate in ("0.01", "1.0")]
    if any([running.wait() for running in jobs]):  # noqa: C419
        sys.exit("a job failed")
    stats = cache.stats()
    print(f"{stats.items} images, read {stats.hits + stats.misses} times, decoded {stats.misses}")


def make_images(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir()
        for number in range(64):
            pixels = generator.integers(128, size=(120, 160, 3), dtype=np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(folder / name / f"{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--rate", type=float, help="run one job, with this learning rate")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := options.folder):
            make_images(folder := Path(scratch))
        if options.rate is None:
            sweep(folder)
        else:
            job(folder, options.rate)


if __name__ == "__main__":
    main()
