"""Builders of torch's and torchao's quantised models, each with an input."""

import torch
import torch.ao.quantization as q
from torch import nn


def wave(*shape):
    return torch.linspace(0, 99, torch.Size(shape).numel()).sin().view(shape)


def static(make, sample, fuse=(), engine=None):
    def build():
        torch.manual_seed(0)
        if engine:
            torch.backends.quantized.engine = engine
        model = nn.Sequential(q.QuantStub(), *make(), q.DeQuantStub()).eval()
        transposed = any(isinstance(part, nn.ConvTranspose2d) for part in model)
        usual = q.get_default_qconfig(torch.backends.quantized.engine)
        model.qconfig = q.default_qconfig if transposed else usual
        model = q.prepare(q.fuse_modules(model, [list(fuse)]) if fuse else model)
        model(sample)
        return q.convert(model)

    return build, sample


def dynamic(make, sample, **options):
    def build():
        torch.manual_seed(0)
        return q.quantize_dynamic(nn.Sequential(make()), **options)

    return build, sample


def traced():
    from torch.ao.quantization import quantize_fx

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).eval()
    model = quantize_fx.prepare_fx(model, q.get_default_qconfig_mapping(), (IMAGE,))
    model(IMAGE)
    model = quantize_fx.convert_fx(model)
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    return model


def by_torchao(config):
    def build():
        from torchao import quantization

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64))
        quantization.quantize_(model, getattr(quantization, config)())
        return model

    return build, wave(2, 64)


IMAGE, IDS = wave(1, 2, 8, 8), torch.arange(8).view(2, 4)
_ROWS = q.float_qparams_weight_only_qconfig
TORCH = {
    "linear": static(lambda: [nn.Linear(8, 4), nn.LayerNorm(4), nn.ReLU()], wave(2, 8)),
    "conv1d": static(
        lambda: [nn.Conv1d(2, 4, 3, padding=1, padding_mode="reflect")], IMAGE[0, None, :, 0]
    ),
    "conv2d": static(lambda: [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Hardswish()], IMAGE),
    "conv3d": static(lambda: [nn.Conv3d(1, 2, 2)], IMAGE[None]),
    "fused": static(lambda: [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()], IMAGE, "123"),
    "transposed": static(lambda: [nn.ConvTranspose2d(2, 4, 3)], IMAGE),
    "qnnpack": static(lambda: [nn.Conv2d(2, 4, 3), nn.Linear(6, 9)], IMAGE, engine="qnnpack"),
    "dynamic": dynamic(lambda: nn.Linear(8, 4), wave(2, 8)),
    "float16": dynamic(lambda: nn.Linear(8, 4), wave(2, 8), dtype=torch.float16),
    "lstm": dynamic(lambda: nn.LSTM(8, 4, 2, bidirectional=True), wave(3, 2, 8)),
    "gru": dynamic(lambda: nn.GRU(8, 4), wave(3, 2, 8)),
    "cell": dynamic(lambda: nn.LSTMCell(8, 4), wave(2, 8)),
    "embedding": dynamic(lambda: nn.Embedding(9, 8), IDS, qconfig_spec={nn.Embedding: _ROWS}),
    "bag": dynamic(lambda: nn.EmbeddingBag(9, 8), IDS, qconfig_spec={nn.EmbeddingBag: _ROWS}),
    "fx": (traced, IMAGE),
}
TORCHAO = {
    name: by_torchao(f"{name}Config")
    for name in ("Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8WeightOnly")
}
