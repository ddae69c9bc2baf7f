"""The survey's models: shapes that no other suite uses, with random weights."""

from typing import Any

import torch
import transformers

_COMMON = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64}


def _sizes(layers: int, width: int, inner: int, words: int) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
    return dict(zip(names, (layers, width, inner, words), strict=True)) | _COMMON


SMALL, MEDIUM, LARGE = "a 0.5M Llama", "a 66M Llama", "a 340M Llama"
EXPERTS = "a mixture of 1,440 small experts"
_CONFIGS = {
    SMALL: lambda: transformers.LlamaConfig(**_sizes(3, 96, 264, 1003)),
    MEDIUM: lambda: transformers.LlamaConfig(**_sizes(6, 768, 2120, 17003)),
    LARGE: lambda: transformers.LlamaConfig(**_sizes(13, 1344, 3592, 32003)),
    EXPERTS: lambda: transformers.Qwen3MoeConfig(
        **_sizes(12, 96, 264, 1003), num_experts=120, moe_intermediate_size=40
    ),
}


def make(title: str, dtype: torch.dtype = torch.float32) -> Any:
    quiet()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(_CONFIGS[title](), dtype=dtype)


def with_optimizer(title: str) -> tuple[Any, torch.optim.Optimizer]:
    """After one step, so that AdamW has its state."""
    optimizer = torch.optim.AdamW((model := make(title)).parameters())
    model(**batch()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def batch() -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.arange(8)[None])


def quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
