"""The models of `make bench-models`, as functions from tensors to one tensor, with their inputs."""

import inspect
import math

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


def _cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Decoding:
    """Greedy decoding with a static cache. Each call gives the logits of one more token."""

    def __init__(self, model, forward, batch, prompt=32, length=256):
        self._forward, self._length, self._model = forward, length, model
        self._prompt = torch.randint(1000, 30000, (batch, prompt), generator=torch.Generator().manual_seed(0))
        self._cache = transformers.StaticCache(model.config, length)
        self._keywords = {_cache_keyword(model): self._cache}
        self._start(self._prompt)

    def _start(self, prompt):
        self._cache.reset()
        self._position = prompt.shape[1]
        self._token = self._model(prompt, **self._keywords).logits[:, -1:].argmax(-1)

    def __call__(self):
        if self._position == self._length:
            self._start(self._prompt)
        logits = self._forward(self._token, **self._keywords).logits
        self._token, self._position = logits.argmax(-1), self._position + 1
        return logits

    def perplexity(self):
        """Of `_TEXT`, which is fed one token at a time."""
        tokens = transformers.AutoTokenizer.from_pretrained(DECODER)(_TEXT).input_ids[: self._length]
        tokens, total = torch.tensor(tokens).expand(len(self._prompt), -1), 0.0
        self._start(tokens[:, :1])
        for position in range(2, tokens.shape[1]):
            self._token = tokens[:, position - 1 : position].clone(memory_format=torch.contiguous_format)
            total -= float(self()[0, 0].float().log_softmax(0)[tokens[0, position]])
        return math.exp(total / (tokens.shape[1] - 2))


_TEXT = """\
A river that reaches flat land slows down, and drops the sand and mud that it has carried from the hills. Over many \
years these build up into banks, and the water has to find new ways round them. That is why a large river often \
meets the sea through many small channels instead of one. The soil between the channels is rich, so people have \
farmed it for thousands of years, although it floods. They dig ditches to drain the fields in the wet season, and \
use the same ditches to water them in the dry one. When a dam is built upstream, the floods become smaller, but the \
mud stays behind the dam. The sea then wears the coast away faster than the river can repair it, and salt water \
creeps into the wells. Engineers have tried several answers. Some open the gates for a few days each spring, to wash \
the mud through. Others plant trees along the shore, whose roots hold the ground together and break the force of the \
waves. Neither is cheap, and neither works everywhere. The first step is always to measure: how much water passes \
each day, how much it carries, and how quickly the land is sinking under its own weight. Only then can a town decide \
what to protect and what to move."""

TRAINED = ("transformer", "ResNet-18")


def load_training(name):
    """A classifier with random weights, a batch for it, and the labels."""
    torch.manual_seed(0)
    if name == "ResNet-18":
        model = transformers.ResNetForImageClassification(MODELS[name])
        return model.train(), torch.randn(8, 3, _SIDE, _SIDE), torch.randint(2, (8,))
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.BertConfig(
        vocab_size=4096, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    return model.train(), torch.randint(4096, (8, _TOKENS)), torch.randint(2, (8,))


def training_step(model, x, labels):
    """Forward, backward and AdamW's step. The optimizer is PyTorch's fused one, whoever compiled the model."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).logits, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
