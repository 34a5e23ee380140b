"""Early stopping on trained classifiers, against one T that is enough for the worst row."""

import dataclasses
import functools
import math

import torch
from tasks import Task, digits
from torch import nn

import mcdrop

TRAINING_ROWS, EPOCHS, BATCH = 700, 60, 50
# A row's limit is judged from other masks, and so many times as many as it has had.
TRUTH_FACTOR = 10
TOP_CAP, PILOT_SAMPLES = 1000, 2000
Z = 2.5758


def _head():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 10))


def _network():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Dropout2d(0.1)),
        *(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.1), nn.Linear(64, 10)),
    )


@functools.cache
def classifier(name, epochs):
    """Trained on some of the digits, and the others."""
    pixels, labels = digits()
    torch.manual_seed(0)
    order, model = torch.randperm(len(pixels)), {"head": _head, "network": _network}[name]()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with torch.enable_grad():
        for _ in range(epochs):
            for rows in order[torch.randperm(TRAINING_ROWS)].split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
                optimizer.step()
    return model.eval(), pixels[order[TRAINING_ROWS:]]


@dataclasses.dataclass(frozen=True)
class Stopping(Task):
    """`samples` is the cap."""

    tolerance: float = 0.01
    epochs: int = EPOCHS

    def shrunk(self):
        return dataclasses.replace(self, rows=20, samples=100, tolerance=0.2, epochs=1)

    def build(self):
        model, x = classifier(self.name, self.epochs)
        return model, x[: self.rows]

    def contestant(self, name, module):
        head = mcdrop.MCDropout(module, output="softmax", samples=self.samples)
        if name == "one T":  # the paper's Eq. 5
            x = self.build()[1].to(next(module.parameters()).device)
            worst = head.predict(x, samples=min(self.samples, PILOT_SAMPLES), seed=1).std.max()
            head.samples = max(2, math.ceil((Z * worst / self.tolerance) ** 2))
        elif name == "top":
            head.tolerance, head.samples = "top", min(self.samples, TOP_CAP)
        else:
            head.tolerance = self.tolerance
        return lambda x: (name, head.samples, head.predict(x, seed=0))

    def judge(self, result, module, x):
        name, cap, prediction = result
        if name == "one T":
            return {"mean_samples": cap}
        head, counts = mcdrop.MCDropout(module, output="softmax"), prediction.samples
        limit = torch.empty_like(prediction.mean)
        for count in counts.unique().tolist():
            rows = counts == count
            limit[rows] = head.predict(x[rows], samples=TRUTH_FACTOR * count, seed=2).mean
        if name == "top":
            missed = prediction.mean.argmax(1) != limit.argmax(1)
        else:
            missed = ((prediction.mean - limit).abs() > self.tolerance).any(1)
        shares = {"mean_samples": counts, "missed": missed, "capped": counts == cap}
        return {key: float(values.double().mean()) for key, values in shares.items()}


CLASSIFIERS = [Stopping(name, 1097, 20_000) for name in ("head", "network")]
