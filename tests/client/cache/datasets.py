"""Apart from the tests, so that a spawned worker can import them."""

import numpy as np
import PIL.Image
import torch


class Images:
    """Counts its reads, in whichever process they happen."""

    def __init__(self, client, length=24):
        self.reads, self.length = client.counter("reads"), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not -self.length <= index < self.length:
            raise IndexError(index)
        self.reads.add()
        return PIL.Image.new("RGB", (64, 48), (int(index) % self.length, 0, 0)), int(index)


class Batched(Images):
    def __init__(self, client):
        super().__init__(client)
        self.asked = []

    def __getitems__(self, indices):
        self.asked.append(indices)
        return [self[index] for index in indices]


def augment(sample):
    """In place, so that it would show if it reached the stored image."""
    image, label = sample
    image.putpixel((0, 0), (image.getpixel((0, 0))[0] + 100, 0, 0))
    return torch.from_numpy(np.array(image)), label
