"""A transformers model in bfloat16, whose weights every process on the node shares.

python with_transformers.py FOLDER

FOLDER has config.json and safetensors files, as `huggingface_hub.snapshot_download` gives them.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

import shmd


def open_shared(folder, dtype=torch.bfloat16):
    client = shmd.Client()
    config = transformers.AutoConfig.from_pretrained(folder)
    weights = client.weights(folder, dtype=dtype, keep=60)
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)

    # Some models keep a few weights in float32, as T5 does under float16. Those must not be rounded
    # on the way, so one process takes them from the usual call.
    kept = [n for n, t in model.state_dict().items() if t.is_floating_point() and t.dtype != dtype]
    if kept:

        def unrounded():
            usual = model_class.from_pretrained(folder, dtype=dtype).state_dict()
            return {name: usual[name] for name in kept}

        exact = client.load(f"unrounded/{folder}", unrounded, version=str(dtype), keep=60)
        model.load_state_dict(exact, strict=False, assign=True)
    if model.can_generate():
        model.generation_config = generation_config(Path(folder))
    return model


def generation_config(folder):
    """With no folder, from_pretrained does not read it."""
    if (folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return transformers.GenerationConfig.from_model_config(settings)


if __name__ == "__main__":
    model = open_shared(sys.argv[1])
    print(f"{model.num_parameters():,} parameters, {shmd.private_bytes(model):,} private bytes")
