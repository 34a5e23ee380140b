"""The networks around heads: the paper's, a detector and two segmenters, with random weights."""

import copy
from dataclasses import replace

import torch
import torchvision
from torch import nn
from torch.nn import functional
from workloads import VGG, Workload

import mcdrop


class WholeVgg(Workload):
    """VGG16 with its convolutions, on images."""

    def build(self):
        trunk = torchvision.models.vgg16().features
        head = super().build()[0]
        return nn.Sequential(trunk, nn.Flatten(), *head), torch.randn(self.rows, 3, 224, 224)


class Network(Workload):
    """`head` is the height and width of its images."""

    def shrunk(self):
        return replace(
            self, head="224 224" if "Dense" in self.name else "64 64", rows=1, samples=10
        )

    def images(self):
        torch.manual_seed(0)
        return torch.randn(self.rows, 3, *map(int, self.head.split()))


class Paper(Network):
    """One of mcdrop.models. With "head" in its name, the trunk runs beforehand."""

    def build(self):
        images, name = self.images(), self.name.split(",")[0]
        outputs = {"DenseVGG16": 1000, "MultilabelVGG16": 102, "FullyConvolutionalVGG16": 20}
        model = getattr(mcdrop.models, name)(outputs[name], samples=self.samples).eval()
        if "head" not in self.name:
            return model, images
        with torch.no_grad():
            return model.classifier, getattr(model, "windows", model.features)(images)

    def predictor(self, module):
        return lambda x, **call: mcdrop.predict(module, x, **call)

    def batched(self, module):
        head = super().batched(nn.Sequential(*getattr(module, "classifier", module)))
        trunk = getattr(module, "windows", getattr(module, "features", nn.Identity()))
        return lambda x: head(trunk(x))


class Detector(Network):
    def build(self):
        images = self.images()
        model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
            weights_backbone=None, min_size=min(images.shape[2:]), rpn_post_nms_top_n_test=300
        )
        return with_live_norms(
            model, lambda: model.backbone(model.transform(images)[0].tensors)
        ), images

    def _through(self, module, replace_head):
        """Runs the whole detector, and returns the prediction of its regions for the check."""
        model = mcdrop.detection.adapt(copy.deepcopy(module), samples=self.samples, p=self.p)
        sampler, seen = model.roi_heads.sampler, {}
        predict = replace_head(sampler)

        def record(x):
            seen["prediction"] = predict(x, **seen["call"])
            return seen["prediction"]

        def run(images, **call):
            seen["call"] = call
            model(images)
            return seen["prediction"]

        vars(sampler)["predict"] = record
        return run

    def predictor(self, module):
        return self._through(module, lambda sampler: sampler.predict)

    def batched(self, module):
        def batched_head(sampler):
            layers = [nn.Dropout(self.p) if type(one) is nn.Dropout else one for one in sampler]
            return Workload.batched(self, nn.Sequential(*layers))

        return self._through(module, batched_head)


def with_live_norms(model, run):
    """Gives the BatchNorms real statistics, or the outputs would fade or explode."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        run()
    return model


class UNet(nn.Module):
    """Dropout in the two deepest blocks of the encoder, as in the first U-Net."""

    def __init__(self, p, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
            return nn.Sequential(
                first,
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
                second,
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            )

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        for deep in self.down[-2:]:
            deep.append(nn.Dropout(p))
        self.up = nn.ModuleList(block(3 * width, width) for width in widths[-2::-1])
        self.last = nn.Conv2d(widths[0], 8, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            x = layer(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for layer, skip in zip(self.up, skips[-2::-1]):
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1))
        return self.last(x)


class DeepLab(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.inner = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)

    def forward(self, x):
        return self.inner(x)["out"]


class Segmenter(Network):
    def build(self):
        images = self.images()
        model = {"U-Net": UNet, "DeepLabV3": DeepLab}[self.name](self.p)
        return with_live_norms(model, lambda: model(torch.randn(4, *images.shape[1:]))), images

    def predictor(self, module):
        return mcdrop.MCDropout(module, output=self.output, samples=self.samples).predict


AGAINST_SAMPLES = [WholeVgg(f"vgg16-{t}", VGG, "softmax", 1, t, 0.5) for t in (10, 25, 50, 100)]
PAPER = [
    Paper(name + part, size, output, rows, 100, 0.5)
    for name, size, output, rows in [
        ("DenseVGG16", "256 320", "identity", 2),
        ("MultilabelVGG16", "224 224", "sigmoid", 4),
        ("FullyConvolutionalVGG16", "512 512", "sigmoid", 1),
    ]
    for part in ("", ", head")
] + [Detector("Faster R-CNN", "480 640", "softmax", 1, 100, 0.5)]
SEGMENTERS = [Segmenter(name, "128 128", "softmax", 2, 20, 0.5) for name in ("U-Net", "DeepLabV3")]
