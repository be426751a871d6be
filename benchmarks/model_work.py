"""The models of `make bench-models`, as functions from tensors to one tensor, with their inputs."""

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_TOKENS, _SIDE = 128, 224
# A name is pretrained. A configuration gets random weights.
MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased",
    "DistilGPT2": "distilbert/distilgpt2",
    "DINOv2-S": "facebook/dinov2-small",
    "Whisper-tiny": "openai/whisper-tiny",
    "ResNet-50": "microsoft/resnet-50",
    "ResNet-18": transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
    "MobileNetV2": transformers.MobileNetV2Config(tf_padding=False),
    "RegNetY": transformers.RegNetConfig(depths=[1, 3, 8, 2], hidden_sizes=[64, 128, 320, 768], groups_width=16),
    "ConvNeXt-T": transformers.ConvNextConfig(layer_scale_init_value=0.5),
}


class Features(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        extra = {"use_cache": False} if self.model.config.model_type == "gpt2" else {}
        return self.model(x, **extra).last_hidden_state


def load(name, batch):
    torch.manual_seed(0)
    source = MODELS[name]
    is_pretrained = isinstance(source, str)
    model = (transformers.AutoModel.from_pretrained if is_pretrained else transformers.AutoModel.from_config)(source)
    if model.main_input_name == "pixel_values":
        x = torch.randn(batch, 3, _SIDE, _SIDE)
    elif model.main_input_name == "input_features":
        model, x = model.encoder, torch.randn(batch, model.config.num_mel_bins, 3000)
    else:
        x = torch.randint(1000, 30000, (batch, _TOKENS))
    if not is_pretrained:
        _calibrate(model, x)
    return Features(model).eval(), x


def _calibrate(model, x):
    """Gives batch norms the statistics of `x`. Random layers would otherwise shrink it to denormals."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(x)


DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_decoder(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=getattr(torch, dtype)).eval()


class Decoding:
    """Greedy decoding with a static cache. Each call gives the logits of one more token."""

    def __init__(self, model, forward, batch, prompt=32, length=256):
        self._forward, self._length, self._model = forward, length, model
        self._prompt = torch.randint(1000, 30000, (batch, prompt), generator=torch.Generator().manual_seed(0))
        self._cache = transformers.StaticCache(model.config, length)
        self._start()

    def _start(self):
        self._cache.reset()
        self._position = self._prompt.shape[1]
        self._token = self._model(self._prompt, past_key_values=self._cache).logits[:, -1:].argmax(-1)

    def __call__(self):
        if self._position == self._length:
            self._start()
        logits = self._forward(self._token, past_key_values=self._cache).logits
        self._token, self._position = logits.argmax(-1), self._position + 1
        return logits
