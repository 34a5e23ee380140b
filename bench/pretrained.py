"""Models from other libraries. Only those for text have trained weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from networks import Network
from paper import with_live_norms

TEXT_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VOCABULARY = range(2000, 20000)


def text_model(task, name):
    models = getattr(pytest.importorskip("transformers"), f"AutoModelFor{task}Classification")
    return models.from_pretrained(name)


def tiny_text_model(task, architecture):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(architecture, **TEXT_SIZES)
    return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config)


def deeplab(backbone):
    segmentation = pytest.importorskip("torchvision.models.segmentation")
    model = getattr(segmentation, f"deeplabv3_{backbone}")(weights_backbone=None)
    return with_live_norms(model, lambda: model(torch.randn(4, 3, 64, 64)))


def monai(name, **settings):
    networks = pytest.importorskip("monai.networks.nets")
    return getattr(networks, name)(spatial_dims=3, in_channels=1, out_channels=3, **settings)


class OnTokens(Network):
    has_heavy_tails = True

    def build(self):
        return super().build()[0], torch.randint(VOCABULARY.start, VOCABULARY.stop, self.shape)


class OnImages(Network):
    def shrunk(self):
        rows, channels, *sides = super().shrunk().shape
        return replace(super().shrunk(), shape=(rows, channels, *[16] * len(sides)))


def text(name, task, source, architecture):
    tiny = partial(tiny_text_model, task, architecture)
    return OnTokens(name, partial(text_model, task, source), (1, 24), 10, tiny=tiny)


def volumes(name, **settings):
    make = partial(monai, name, **settings)
    return OnImages(f"MONAI {name}", make, (1, 1, 48, 48, 48), 10, class_axis=1)


def with_rows(network, rows):
    return replace(network, name=f"{network}, {rows} rows", shape=(rows, *network.shape[1:]))


SST_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILBERT = text("DistilBERT", "Sequence", SST_2, "distilbert")
TAGGER = text("BERT for tokens", "Token", "dslim/bert-base-NER", "bert")
DEEPLAB = OnImages(
    "DeepLabV3",
    partial(deeplab, "resnet50"),
    (1, 3, 96, 96),
    10,
    class_axis=1,
    tiny=partial(deeplab, "mobilenet_v3_large"),
)
AT_ONE_ROW = [
    DISTILBERT,
    TAGGER,
    DEEPLAB,
    volumes("UNet", channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2, dropout=0.2),
    volumes("SegResNet", dropout_prob=0.2),
]
AT_MANY_ROWS = [with_rows(DISTILBERT, 16), with_rows(TAGGER, 8), with_rows(DEEPLAB, 4)]
