"""What the studies share: their options, Fashion-MNIST, a small classifier and a training loop."""

import argparse
import gzip
import sys
from pathlib import Path

import numpy
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

GARMENTS = [
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", action="store_true", help="a few seconds, with useless results")
    parser.add_argument("--out", type=Path, default=Path("build/examples"), help="for the pictures")
    parser.add_argument(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder with Fashion-MNIST's four .gz files",
    )
    return parser


def fashion_mnist(options, part):
    """The images, in [0, 1], and the classes of "train" or "t10k" (Xiao, Rasul and Vollgraf)."""

    def read(kind, header):
        content = gzip.decompress((options.fashion / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(numpy.frombuffer(content, numpy.uint8, offset=header))

    try:
        images, classes = read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8)
    except (OSError, EOFError) as error:
        sys.exit(
            f"cannot read Fashion-MNIST ({error}); run `apt install dataset-fashion-mnist`, or get "
            "its files from github.com/zalandoresearch/fashion-mnist and pass --fashion FOLDER"
        )
    count = 300 if options.small else None
    return images[:count] / 255, classes[:count].long()


def loader(*tensors, size=500):
    return DataLoader(TensorDataset(*tensors), size)


def train(model, inputs, targets, loss, epochs, *, size=128, rate=3e-3, weight_decay=0.0):
    optimizer = torch.optim.Adam(model.train().parameters(), weight_decay=weight_decay)
    steps = epochs * -(-len(inputs) // size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in trange(epochs, desc="training", leave=False, disable=None):
        for rows in torch.randperm(len(inputs)).split(size):
            optimizer.zero_grad()
            loss(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def trained_classifier(options):
    """Two convolutions under a head shaped like VGG's, trained on Fashion-MNIST."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(800, 256), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(256, 10),
    )
    return train(model, *fashion_mnist(options, "train"), nn.CrossEntropyLoss(), epochs=6)


def figure(width, height):
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def save(figure, options, name):
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out / name)
    print(f"\nWrote {options.out / name}")
