"""Any of transformers' architectures at a tiny size, inputs for it, and all that it computes."""

import contextlib
import dataclasses
import inspect
import random
import re

import numpy as np
import torch
import transformers
import xxhash
from transformers.models.auto import modeling_auto

# Every name that some configuration has for a size. Each takes those that it knows.
_SIZES = {
    32: "hidden_size d_model embedding_size projection_dim intermediate_size d_ff ffn_dim d_inner "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size word_embed_proj_dim "
    "shared_expert_intermediate_size n_embd n_inner dim emb_dim embed_dim image_size mlp_dim "
    "ffn_hidden_size shared_intermediate_size intermediate_size_mlp out_hidden_size lru_width "
    "encoder_hidden_size attention_hidden_size expert_ffn_hidden_size pooler_hidden_size "
    "vision_hidden_size projection_size mamba_d_ssm d_embed",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_layers n_layer "
    "n_layers depth num_attention_heads num_key_value_heads encoder_attention_heads num_heads "
    "decoder_attention_heads n_head n_heads num_experts_per_tok num_conv_pos_embedding_groups "
    "num_encoder_layers moe_topk moe_k",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_conv_pos_embeddings "
    "mamba_n_heads",
    1: "pad_token_id bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
    16: "head_dim d_kv d_head kv_lora_rank q_lora_rank v_head_dim mamba_d_head mamba_d_state "
    "mamba_chunk_size",
    8: "rotary_dim max_source_positions qk_rope_head_dim qk_nope_head_dim patch_size",
    64: "vocab_size vocab_size_per_layer_input",
    63: "image_token_id image_token_index",
}
_ALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _without(pattern):
    return {name: size for name, size in _ALL.items() if not re.search(pattern, name)}


# To try in turn. Where sizes depend on each other, the later ones leave more of them alone.
SIZES = (
    _ALL,
    {**_without("^head_dim|patch_size|image_size|conv_pos"), "num_hidden_layers": 4},
    {**_without("^head_dim|d_kv|d_head|mamba|rope|rotary"), "head_dim": 128},
    _without("(?<!ffn)_dim$|^dim|hidden_size|head|^d_[mke]|embd|embed|_size$(?<!te_size)|mamba")
    | {"vocab_size": 64},
)
# Some configurations have no default for these.
_REQUIRED = ("vocab_size", "num_experts_per_tok")
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_NO_SUPPRESSION = {"suppress_tokens": None, "begin_suppress_tokens": None}
EXTRA = {
    "resnet": _STAGES,
    "convnext": {**_STAGES, "num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "whisper": _NO_SUPPRESSION,
}
# The first of these that has an architecture gives its class.
_HEADS = "IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM"
_MOST_BYTES = 150 << 20
TOKENS = torch.arange(2, 10).view(1, 8)


def names():
    return sorted({*modeling_auto.MODEL_MAPPING_NAMES, *_table("CAUSAL_LM"), *_table(_HEADS)})


def _table(heads):
    tables = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads.split())
    return {name: kind for table in reversed(list(tables)) for name, kind in table.items()}


def class_of(name):
    """One that generates, unless the architecture is an encoder that merely can be made to."""
    masked = name in _table("MASKED_LM")
    table = {**modeling_auto.MODEL_MAPPING_NAMES, **({} if masked else _table("CAUSAL_LM"))}
    found = {**_table("CAUSAL_LM"), **table, **_table(_HEADS)}[name]
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _shrunk(config, sizes):
    """The arguments that make a smaller one of the same."""
    values = vars(config)
    keys = {config.attribute_map.get(key, key): size for key, size in sizes.items()}
    small = {key: size for key, size in keys.items() if type(values.get(key)) is int}
    small |= {key: sizes[key] for key in _REQUIRED if values.get(key, 0) is None}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[key] = {"model_type": value.model_type, **_shrunk(value, sizes)}
        elif key in ("layer_types", "mlp_layer_types") and value:
            kinds = list(dict.fromkeys(value))
            small[key] = (kinds * 4)[: sizes["num_hidden_layers"]]
        elif key == "rope_parameters" and type(config).__name__.startswith("Glm4"):
            small[key] = {**value, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        elif key == "conv_dim":
            small[key] = [16] * len(value)
    return small


def config_of(name, sizes):
    default = transformers.AutoConfig.for_model(name)
    config = type(default)(**_shrunk(default, sizes) | EXTRA.get(name, {}))
    expected = class_of(name).config_class
    return config if isinstance(config, expected) else config.get_text_config()


def _seed():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)


def build(name, sizes=_ALL):
    kind = class_of(name)
    with torch.device("meta"):
        size = sum(tensor.nbytes for tensor in kind(config_of(name, sizes)).state_dict().values())
    if size > _MOST_BYTES:
        raise MemoryError(f"{size >> 20} MiB is not tiny")
    _seed()
    # Only the plain attention gives its weights.
    return kind._from_config(config_of(name, sizes), attn_implementation="eager").eval()


def _candidates(model):
    """Inputs that it may take, with the fullest first."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = side if type(side := getattr(vision, "image_size", None)) is int else 64
    audio = getattr(config, "encoder_config", None) or config
    bins = getattr(audio, "num_mel_bins", None) or getattr(audio, "input_feat_per_channel", 80)

    def wave(*shape):
        return torch.linspace(0, 99, int(np.prod(shape))).sin().view(shape)

    image = wave(1, getattr(vision, "num_channels", 3), side, side)
    video = wave(1, getattr(vision, "num_frames", 2), 3, side, side)
    # With an image's places among the tokens, for each number of them that a model may want.
    places = [torch.cat([torch.full((1, count), 63), TOKENS], 1) for count in (16, 17, 4, 1)]
    options = [
        *({"input_ids": tokens, "pixel_values": image} for tokens in (*places, TOKENS)),
        {"pixel_values": image},
        {"pixel_values": video},
        {"pixel_values_videos": video},
        {"input_values": wave(1, 2000)},
        {"input_values": wave(1, 1, 2000)},
        {"input_features": wave(1, bins, 16)},
        {"input_features": wave(1, 16, bins)},
        {"input_values": wave(1, getattr(config, "max_length", 16), bins)},
        {"input_features": wave(1, 16, bins), "attention_mask": torch.ones(1, 16).long()},
        {"input_ids": TOKENS},
        {"input_ids": TOKENS, "bbox": torch.zeros(1, 8, 4).long()},
        {"inputs_embeds": wave(1, 8, 32)},
    ]
    for inputs in options:
        if inputs.keys() <= takes.keys():
            yield inputs, {"decoder_input_ids": TOKENS} if "decoder_input_ids" in takes else {}


@torch.no_grad()
def outputs(model):
    """By name: every output, with all optional ones on, a loss and a generation."""
    recorded = [getattr(part, "_can_record_outputs", None) or () for part in model.modules()]
    keys = {"hidden_states", "attentions"}.union(*recorded)
    wanted = [{f"output_{key}": True for key in some} for some in (keys, keys & _USUAL, ())]
    error = TypeError("it takes none of the usual inputs")
    for optional in wanted:
        for inputs, more in _candidates(model):
            _seed()
            try:
                found = {"forward": model(**inputs, **more, **optional)}
            except Exception as raised:
                error = raised
                continue
            # A model that cannot do one of these fails in the same way in each process.
            with contextlib.suppress(Exception):
                labels = more.get("decoder_input_ids", inputs.get("input_ids"))
                found["loss"] = model(**inputs, **more, **optional, labels=labels).loss
            with contextlib.suppress(Exception):
                start = {"decoder_start_token_id": 1} if more else {}
                found["generation"] = model.generate(**inputs, **start, max_new_tokens=3)
            return dict(flattened(found))
    raise error


_USUAL = {"hidden_states", "attentions"}


def flattened(value, path=""):
    """Each tensor in it, as its dtype, shape and a hash of its bytes."""
    if isinstance(value, torch.Tensor):
        data = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        digest = xxhash.xxh3_128_digest(data.view(torch.uint8).numpy())
        yield path, (str(value.dtype), tuple(value.shape), digest)
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from flattened(part, f"{path}/{key}")
    elif isinstance(value, (list, tuple)):
        yield from flattened(dict(enumerate(value)), path)
    elif dataclasses.is_dataclass(value) or "Cache" in str(type(value).__mro__):
        yield from flattened(vars(value), path)
