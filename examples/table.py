"""The plain network against the mean, optimistic and pessimistic scores, over a grid of T and p.

It trains a classifier on Fashion-MNIST, and a multilabel network on the yeast genes of Elisseeff
and Weston. With --imagenet it evaluates torchvision's pretrained VGG16 densely instead.
"""

import common
import river.datasets
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

import mcdrop


def classifier(options):
    model = common.trained_classifier(options)
    test = common.loader(*common.fashion_mnist(options, "t10k"))
    return mcdrop.metrics.table(model, test, output="softmax", seed=0)


def multilabel(options):
    torch.manual_seed(0)
    genes = [(list(x.values()), list(y.values())) for x, y in river.datasets.Yeast()]
    x, y = (torch.tensor(part, dtype=torch.float32) for part in zip(*genes))
    known, new = torch.randperm(len(x)).split(1500)
    x = (x - x[known].mean(0)) / x[known].std(0)
    model = nn.Sequential(
        *(nn.Linear(x.shape[1], 512), nn.ReLU(), nn.Dropout(0.5)),
        mcdrop.models.Maxout(512, 256),
        nn.Linear(256, y.shape[1]),
    )
    epochs = 1 if options.small else 30
    common.train(model, x[known], y[known], nn.BCEWithLogitsLoss(), epochs, rate=1e-3)
    return mcdrop.metrics.table(model, common.loader(x[new], y[new]), output="sigmoid", seed=0)


def imagenet(folder):
    weights = torchvision.models.VGG16_Weights.DEFAULT
    usual = weights.transforms()
    steps = [
        transforms.Resize(256),
        transforms.ToTensor(),
        transforms.Normalize(usual.mean, usual.std),
    ]
    images = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps), allow_empty=True)
    if len(images.classes) != 1000:
        raise SystemExit(f"{folder} has {len(images.classes)} folders; expected ImageNet's 1000")
    model = mcdrop.models.DenseVGG16(weights=weights).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # One image at a time, since they keep their own proportions.
    return mcdrop.metrics.table(model, DataLoader(images, 1, num_workers=2), seed=0)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--imagenet", help="the validation images, in a folder for each synset")
    options = parser.parse_args()
    if options.imagenet:
        print(imagenet(options.imagenet))
    else:
        print(f"Fashion-MNIST\n\n{classifier(options)}\n")
        print(f"Yeast\n\n{multilabel(options)}")
