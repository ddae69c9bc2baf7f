"""safetensors files as the Hub has them, and what plain code makes of them."""

import hashlib
import json

import torch
from safetensors.torch import load_file, save


def snapshot(root, *shards, revision="main"):
    """A folder of symlinks to blobs, with an index. Returns it and the paths of its shards."""
    folder = root / "snapshots" / revision
    folder.mkdir(parents=True)
    (root / "blobs").mkdir(exist_ok=True)

    def add(name, data):
        blob = root / "blobs" / hashlib.sha256(data).hexdigest()
        if not blob.exists():
            blob.write_bytes(data)
        (folder / name).symlink_to(f"../../blobs/{blob.name}")
        return folder / name

    paths = [
        add(f"model-{n:05}-of-{len(shards):05}.safetensors", save(shard, {"format": "pt"}))
        for n, shard in enumerate(shards, 1)
    ]
    places = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
    add("model.safetensors.index.json", json.dumps({"weight_map": places}).encode())
    return folder, paths


def plainly(*paths, dtype=None):
    tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    return {n: t.to(dtype) if dtype and t.is_floating_point() else t for n, t in tensors.items()}


def bits_of(tensors):
    """Equal for two dicts only if they have the same order, dtypes, shapes and bytes."""

    def digest(tensor):
        return hashlib.sha256(tensor.cpu().reshape(-1).view(torch.uint8).numpy()).hexdigest()

    return [(name, t.dtype, tuple(t.shape), digest(t)) for name, t in tensors.items()]
