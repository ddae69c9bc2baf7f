"""A loaded model computes what the plain one does, in processes that did not build it."""

import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import shmd
from tests.harness.needs import need_library
from tests.harness.programs import ROOT

pytestmark = pytest.mark.integration

# By kind: the architectures, and what each must be seen to give.
ARCHITECTURES = {
    "encoders": ("bert roberta distilbert albert electra deberta-v2 modernbert", "forward"),
    "decoders": (
        "gpt2 gptj gpt_neox opt bloom llama mistral qwen2 qwen3 gemma2 phi mamba t5 bart marian",
        "forward, generation, loss",
    ),
    "experts": ("mixtral qwen2_moe qwen3_moe olmoe gpt_oss", "forward, generation, loss"),
    "vision": ("vit deit beit dinov2 resnet convnext swin mobilenet_v2", "forward"),
    "speech": ("wav2vec2 hubert wavlm", "forward"),
    "speech to text": ("whisper", "forward, generation, loss"),
    "image and text": ("clip siglip", "forward"),
    "image to text": ("llava paligemma", "forward, generation, loss"),
}
LIBRARIES = {"torch": 15, "torchao": 3, "timm": 6, "peft": 4, "sentence_transformers": 1}


def verdicts(*names):
    command = [sys.executable, "-m", "tests.models.judge", *names]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines()[:-1])


def test_transformers():
    kinds = {name: kind for names, kind in ARCHITECTURES.values() for name in names.split()}
    found = verdicts(*kinds, "extensions")
    assert len(kinds) >= 40 and len(found) == len(kinds) + 4
    for name, verdict in found.items():
        assert verdict.startswith("passed with 0 private bytes"), name
        assert kinds.get(name, "forward") in verdict, name


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries(library):
    need_library(library, environment=".venv-cuda" if library == "timm" else ".venv")
    # torch's own quantised layers pack their weights anew in each process.
    passed = "passed" if library == "torch" else "passed with 0 private bytes"
    found = verdicts(library)
    assert [name for name in found if not found[name].startswith(passed)] == []
    assert len(found) == LIBRARIES[library]


@pytest.mark.parametrize("travels", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_works_after_a_load(client, travels):
    from tests.models import tiny

    (original := tiny.build("bert")).gradient_checkpointing_enable()
    model = client.load("model", lambda: original)
    if travels:
        model = pickle.loads(ForkingPickler.dumps(model))
    assert shmd.private_bytes(model) == 0
    assert model.is_gradient_checkpointing
    model.train()(tiny.TOKENS).pooler_output.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_sent_on_with_the_engine_that_packed_it(client):
    """The judge sees this only on a CPU whose engines round differently."""
    from tests.models import quantised

    usual = torch.backends.quantized.engine
    try:
        model = client.load("model", quantised.TORCH["qnnpack"][0])
    finally:
        torch.backends.quantized.engine = usual
    for _ in range(2):
        message = bytes(ForkingPickler.dumps(model))
        assert message.count(b"qnnpack") == 2
        model = pickle.loads(message)
