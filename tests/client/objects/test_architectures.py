"""Small transformers models with random weights load shared, and compute what they did."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers

import shmd

pytestmark = pytest.mark.integration

# Every name that some configuration has for a size. Each takes those that it knows.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "projection_dim"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"], 32),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_decoder_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    "vocab_size": 64,
    "head_dim": 16,
    "d_kv": 16,
    "num_experts_per_tok": 2,
    "rotary_dim": 8,
    "image_size": 32,
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "max_source_positions": 8,
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
EXTRA = {
    "resnet": STAGES,
    "convnext": {**STAGES, "num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "whisper": {"suppress_tokens": None, "begin_suppress_tokens": None},
}

TOKENS = torch.arange(2, 10).view(1, 8)
INPUTS = {
    "bert roberta distilbert albert electra deberta-v2 modernbert gpt2 gptj gpt_neox opt "
    "bloom llama mistral qwen2 qwen3 gemma2 phi mamba "
    "mixtral qwen2_moe qwen3_moe olmoe": {"input_ids": TOKENS},
    "t5 bart marian pegasus switch_transformers": {
        "input_ids": TOKENS,
        "decoder_input_ids": TOKENS,
    },
    "vit deit beit dinov2 resnet convnext swin mobilenet_v2": {
        "pixel_values": torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    },
    "wav2vec2 hubert wavlm": {"input_values": torch.linspace(0, 99, 2000).sin()[None]},
    "whisper": {"input_features": torch.ones(1, 80, 16), "decoder_input_ids": TOKENS},
}
INPUTS = {name: inputs for names, inputs in INPUTS.items() for name in names.split()}


def build(name):
    default = transformers.AutoConfig.for_model(name)
    known = {key for key in SMALL if default.attribute_map.get(key, key) in vars(default)}
    sizes = {key: SMALL[key] for key in known if name != "swin" or key == "image_size"}
    config = transformers.AutoConfig.for_model(name, **sizes | EXTRA.get(name, {}))
    return transformers.AutoModel.from_config(config).eval()


@torch.no_grad()
def output(model, name, **options):
    return model(**INPUTS[name], **options).last_hidden_state


@pytest.mark.filterwarnings("error::shmd.PrivateMemoryWarning")
@pytest.mark.parametrize("name", INPUTS)
def test_it_loads_with_equal_outputs_and_no_private_weights(client, name):
    original = build(name)
    # Asking for these leaves local functions on the model, as hooks.
    expected = output(original, name, output_hidden_states=True)
    assert expected.isfinite().all() and expected.any()
    model = client.load("model", lambda: original)
    assert output(model, name).equal(expected)
    assert shmd.private_bytes(model) == 0


@pytest.mark.parametrize("travels", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hidden_states_and_gradient_checkpointing_work_after_a_load(client, travels):
    original = build("bert")
    expected = original(TOKENS, output_hidden_states=True).hidden_states
    original.gradient_checkpointing_enable()
    model = client.load("model", lambda: original)
    if travels:
        model = pickle.loads(ForkingPickler.dumps(model))
    assert shmd.private_bytes(model) == 0
    torch.testing.assert_close(model(TOKENS, output_hidden_states=True).hidden_states, expected)
    assert model.is_gradient_checkpointing
    model.train()(TOKENS).pooler_output.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
