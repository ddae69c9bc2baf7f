"""What the judge is given besides transformers' own architectures: a `build` and its `outputs`."""

import functools
import os
from pathlib import Path

import torch
import transformers

from tests.models import quantised, tiny


def called_with(sample):
    @torch.no_grad()
    def outputs(model):
        state = {key: value for key, value in model.state_dict().items() if "zero_point" in key}
        found = dict(tiny.flattened({"forward": model(sample), "state": state}))
        return found | {
            "/text": str([*model.children()]),
            "/training": [m.training for m in model.modules()],
        }

    return outputs


def of_quantised(table):
    return {name: (build, called_with(sample)) for name, (build, sample) in table.items()}


def timm():
    import timm

    def build(name):
        torch.manual_seed(0)
        return timm.create_model(name).eval()

    @torch.no_grad()
    def outputs(model):
        image = quantised.wave(1, *model.pretrained_cfg["input_size"])
        return dict(
            tiny.flattened({"forward": model(image), "all": model.forward_intermediates(image)})
        )

    names = "test_vit test_resnet test_convnext test_efficientnet test_byobnet test_mambaout"
    return {name: (functools.partial(build, name), outputs) for name in names.split()}


def peft():
    import peft

    def build(config):
        return peft.get_peft_model(tiny.build("llama"), config()).eval()

    def outputs(model):
        optional = {"output_hidden_states": True, "output_attentions": True}
        found = {"forward": model(tiny.TOKENS, labels=tiny.TOKENS, **optional)}
        found["forward"].loss.backward()
        found["gradients"] = [parameter.grad for parameter in model.parameters()]
        found["generation"] = model.generate(input_ids=tiny.TOKENS, max_new_tokens=3)
        with model.disable_adapter():
            found["base"] = model(tiny.TOKENS, **optional)
        return dict(tiny.flattened(found))

    lora = functools.partial(peft.LoraConfig, task_type="CAUSAL_LM", init_lora_weights=False)
    configs = {
        "lora": functools.partial(lora, modules_to_save=["lm_head"]),
        "dora": functools.partial(lora, use_dora=True),
        "ia3": functools.partial(peft.IA3Config, task_type="CAUSAL_LM", init_ia3_weights=False),
        "prompt": functools.partial(
            peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=2
        ),
    }
    return {name: (functools.partial(build, config), outputs) for name, config in configs.items()}


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    def build():
        if not Path("bert").exists():
            tiny.build("bert").save_pretrained("bert")
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two"]
            vocabulary = {word: number for number, word in enumerate(words)}
            transformers.BertTokenizer(vocab=vocabulary).save_pretrained("bert")
        return SentenceTransformer("bert", config_kwargs={"output_hidden_states": True})

    def outputs(model):
        found = {"all": model.encode(["one two", "two"], output_value=None)}
        found["inner"] = model[0].auto_model(tiny.TOKENS)
        return dict(tiny.flattened(found))

    return {"bert": (build, outputs)}


_REMOTE_CODE = """
import logging, random, numpy, torch, transformers
from .scales import SCALES

class Mine(transformers.BertModel):
    def __init__(self, config):
        super().__init__(config)
        SCALES["mine"], Mine.shift = 3, 5
        logging.getLogger("mine").error("constructed")
        random.random(), numpy.random.rand(), torch.rand(1, device="cpu")

    def forward(self, input_ids, **options):
        result = super().forward(input_ids, **options)
        result.pooler_output = result.pooler_output * SCALES["mine"] + self.shift
        return result
"""


def with_remote_code():
    if not (folder := Path("remote")).exists():
        (model := tiny.build("bert")).config.auto_map = {"AutoModel": "mine.Mine"}
        model.save_pretrained(folder)
        (folder / "mine.py").write_text(_REMOTE_CODE)
        (folder / "scales.py").write_text("SCALES = {}")
    # Converted, since a queue, like pickle, realigns weights that are mapped from a file.
    return transformers.AutoModel.from_pretrained(folder, trust_remote_code=True).double()


def outputs_and_saved_files(model):
    model.save_pretrained(saved := Path(f"saved-{os.getpid()}"))
    return tiny.outputs(model) | {"/files": sorted(file.name for file in saved.iterdir())}


def with_own_attention():
    def doubled(module, query, key, value, *arguments, **options):
        sdpa = transformers.AttentionInterface()["sdpa"]
        return sdpa(module, 2 * query, key, value, *arguments, **options)

    transformers.AttentionInterface.register("doubled", doubled)
    (model := tiny.build("llama")).set_attn_implementation("doubled")
    return model


def with_a_quantiser():
    """Its kernel is a variable that only preparing a model sets, as with mxfp4 and eetq."""
    if not Path("llama").exists():
        tiny.build("llama").save_pretrained("llama")
    return transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=Halving())


def outputs_with_a_new_hook(model):
    """A new hook must replace none of those that came with the model."""
    for part in model.modules():
        part.register_forward_hook(lambda *arguments: None)
    return tiny.outputs(model)


def with_a_hook():
    (model := tiny.build("gpt2")).register_forward_hook(_raise_logits)
    return model


def _raise_logits(module, inputs, output):
    output.logits = output.logits + 1


KERNELS = {}


@transformers.quantizers.register_quantization_config("halving")
class Halving(transformers.utils.quantization_config.QuantizationConfigMixin):
    def __init__(self):
        self.quant_method = "halving"


@transformers.quantizers.register_quantizer("halving")
class HalvingQuantiser(transformers.quantizers.HfQuantizer):
    requires_calibration, is_trainable = False, False

    def is_serializable(self):
        return False

    def _process_model_before_weight_loading(self, model, **options):
        KERNELS["halve"] = lambda tensor: tensor / 2
        model.lm_head.register_forward_hook(_halved)


def _halved(module, inputs, output):
    return KERNELS["halve"](output)


SUITES = {
    "torch": lambda: of_quantised(quantised.TORCH),
    "torchao": lambda: of_quantised(quantised.TORCHAO),
    "timm": timm,
    "peft": peft,
    "sentence_transformers": sentence_transformers,
    "extensions": lambda: {
        "remote code": (with_remote_code, outputs_and_saved_files),
        "attention": (with_own_attention, tiny.outputs),
        "quantiser": (with_a_quantiser, tiny.outputs),
        "hook": (with_a_hook, outputs_with_a_new_hook),
    },
}
