"""Regression with bands, on the diabetes data of Efron, Hastie, Johnstone and Tibshirani.

Each fifth of the patients is predicted by a network that has not seen it. Which band holds 95%?
"""

import common
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import mcdrop
from mcdrop import metrics

P, DECAY = 0.1, 0.1
LENGTH_SCALES = torch.logspace(-1, 2, 200).tolist()

options = common.parser(__doc__).parse_args()
torch.manual_seed(0)
x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True, scaled=False))
folds, parts = torch.randperm(len(x)).tensor_split(5), []
for fold, new in enumerate(folds):
    # One fifth chooses the length scale, and with it τ. The other three train the network.
    tuning, *rest = folds[fold + 1 :] + folds[:fold]
    known = torch.cat(rest)
    inputs, targets = ((a - a[known].mean(0)) / a[known].std(0) for a in (x, y[:, None]))
    network = nn.Sequential(
        *(nn.Dropout(P), nn.Linear(10, 50), nn.ReLU(), nn.Dropout(P), nn.Linear(50, 1))
    )
    model = mcdrop.FusedMCHead(network, output="identity", samples=1000, confidence=0.95)
    epochs = 2 if options.small else 200
    common.train(model, inputs[known], targets[known], nn.MSELoss(), epochs, weight_decay=DECAY)

    with torch.no_grad():
        trial, result = model.predict(inputs[tuning]), model.predict(inputs[new])
    tau = max(
        (metrics.model_precision(P, scale, len(known), DECAY / 4) for scale in LENGTH_SCALES),
        key=lambda tau: metrics.log_likelihood(trial, targets[tuning], tau).mean(),
    )
    bands = {
        "E ± z√(σ² + 1/τ)": metrics.prediction_interval(result, tau),
        "E ± zσ": (result.mean - 1.96 * result.std, result.mean + 1.96 * result.std),
        "E ± zσ/√T": (result.pessimistic, result.optimistic),
    }
    parts.append([(low <= targets[new]) & (targets[new] <= high) for low, high in bands.values()])
    likelihood = metrics.log_likelihood(result, targets[new], tau).mean()
    print(f"fold {fold}: τ = {tau:.2f}, log-likelihood {likelihood:.2f} (standardised targets)")

print("\ntargets inside, at a nominal 95%")
for name, inside in zip(bands, zip(*parts)):
    print(f"{name:20}{torch.cat(inside).double().mean():7.1%}")

figure = common.figure(5.5, 3.6)
ax = mcdrop.plot.regression_band(result.mean, result, tau, targets[new], ax=figure.subplots())
ax.set(xlabel="predicted progression", ylabel="progression, standardised", title="The last fold")
common.save(figure, options, "regress.png")
