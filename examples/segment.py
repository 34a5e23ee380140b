"""A small Bayesian SegNet, with dropout around its bottleneck.

Each scene is three Fashion-MNIST images at random places. A pixel's class is that of the garment
on top, wherever its image is not dark.
"""

import common
import torch
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from torch import nn
from torch.nn import functional

import mcdrop

SIDE, BACKGROUND = 48, 10


def scenes(images, classes):
    count = len(images) // 3
    pictures, labels = (
        torch.zeros(count, 1, SIDE, SIDE),
        torch.full((count, SIDE, SIDE), BACKGROUND),
    )
    for index, (top, left) in enumerate(torch.randint(SIDE - 27, (3 * count, 2)).tolist()):
        place = index // 3, ..., slice(top, top + 28), slice(left, left + 28)
        covered = images[index] > 0.05
        pictures[place][covered] = images[index][covered]
        labels[place][covered[0]] = classes[index]
    return pictures, labels


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(1, 16), block(16, 32), block(32, 64)])
        self.middle = nn.Sequential(nn.Dropout(0.3), block(64, 64), block(64, 64), nn.Dropout(0.3))
        self.up = nn.ModuleList(
            [block(64, 32).append(nn.Dropout(0.3)), block(32, 16), nn.Conv2d(16, 11, 3, padding=1)]
        )

    def forward(self, x):
        places = []
        for layer in self.down:
            x, where = functional.max_pool2d(layer(x), 2, return_indices=True)
            places.append(where)
        x = self.middle(x)
        for layer, where in zip(self.up, reversed(places)):
            x = layer(functional.max_unpool2d(x, where, 2))
        return x


options = common.parser(__doc__).parse_args()
torch.manual_seed(0)
model = mcdrop.MCDropout(SegNet(), output="softmax", samples=30)
known = scenes(*common.fashion_mnist(options, "train"))
common.train(model, *known, nn.CrossEntropyLoss(), epochs=6, size=32, rate=1e-2)

pictures, labels = (part[:500] for part in scenes(*common.fashion_mnist(options, "t10k")))
result = mcdrop.predict_dataset(model, common.loader(pictures, size=20), seed=0, progress=False)
model.p = 0
plain = mcdrop.predict_dataset(model, common.loader(pictures, size=20), samples=2, progress=False)

figure = common.figure(11.5, 4)
left, right = figure.subfigures(1, 2, width_ratios=[2.5, 1])
curves = right.subplots()
is_garment = labels != BACKGROUND
print(f"{'accuracy':30}{'all':>8}{'top tenth':>11}{'garments':>10}{'top tenth':>11}")
for name, confidence, scores in [
    ("plain: top probability", plain.mean.amax(1), plain.mean),
    ("top mean", result.mean.amax(1), result.mean),
    ("least mutual information", -result.mutual_information, result.mean),
]:
    right_class, shares = scores.argmax(1) == labels, []
    for pixels in (..., is_garment):
        accuracy = mcdrop.metrics.accuracy_coverage(confidence[pixels], right_class[pixels])[1]
        shares += [accuracy[-1], accuracy[len(accuracy) // 10]]
    print(f"{name:30}{shares[0]:8.1%}{shares[1]:11.1%}{shares[2]:10.1%}{shares[3]:11.1%}")
    mcdrop.plot.accuracy_coverage(
        confidence[is_garment], right_class[is_garment], label=name, ax=curves
    ).set_title("Pixels of garments")

curves.set_ylim(0.5, 1)
curves.legend(loc="lower left", frameon=False, fontsize="small")
colours = ListedColormap([*colormaps["tab10"].colors, "black"])
for row, axes in enumerate(left.subplots(2, 4, width_ratios=[1, 1, 1, 1.1])):
    axes[0].imshow(pictures[row, 0], "gray")
    for ax, classes in zip(axes[1:], (labels[row], result.mean[row].argmax(0))):
        ax.imshow(classes, colours, vmin=0, vmax=BACKGROUND, interpolation="nearest")
    mcdrop.plot.heat_map(result.entropy[row], label="nats", limit=2, ax=axes[3])
    for ax, title in zip(axes, ["scene", "truth", "prediction", "entropy"]):
        ax.set_axis_off()
        ax.set_title("" if row else title)
common.save(figure, options, "segment.png")
