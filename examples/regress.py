"""Regression with bands. Which one holds 90% of the targets, and how wide is it?

The data are the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani, and the 20,190
records of visits to a doctor from the RAND Health Insurance Experiment. Each fifth of the rows is
predicted by networks that have not seen it.
"""

import collections

import common
import numpy
import torch
from sklearn.datasets import load_diabetes
from statsmodels.datasets import randhie
from torch import nn

import mcdrop
from mcdrop import metrics

P, LEVEL, Z = 0.1, 0.9, 1.645
LENGTH_SCALES = torch.logspace(-1, 2, 200).tolist()


def gaussian_loss(outputs, targets):
    mean, log_variance = outputs.chunk(2, -1)
    return nn.functional.gaussian_nll_loss(mean, targets, log_variance.exp())


def trained(output, inputs, targets, epochs, decay):
    width, loss = (2, gaussian_loss) if output == "gaussian" else (1, nn.MSELoss())
    network = nn.Sequential(
        *(nn.Dropout(P), nn.Linear(inputs.shape[1], 50), nn.ReLU()),
        *(nn.Dropout(P), nn.Linear(50, width)),
    )
    model = mcdrop.FusedMCHead(network, output=output, samples=1000, confidence=LEVEL)
    return common.train(model, inputs, targets, loss, epochs, weight_decay=decay).requires_grad_(
        False
    )


def study(name, x, y, epochs, decay, ax):
    torch.manual_seed(0)
    x, y = (torch.tensor(a, dtype=torch.float32) for a in (x, y))
    folds, found = torch.randperm(len(x)).tensor_split(5), collections.defaultdict(list)
    for fold, new in enumerate(folds):
        # One fifth chooses τ and calibrates the conformal bands. The other three train.
        held, *rest = folds[fold + 1 :] + folds[:fold]
        known = torch.cat(rest)
        inputs, targets = ((a - a[known].mean(0)) / a[known].std(0) for a in (x, y[:, None]))
        model = trained("identity", inputs[known], targets[known], epochs, decay)
        trial, result = model.predict(inputs[held]), model.predict(inputs[new])
        model = trained("gaussian", inputs[known], targets[known], epochs, decay)
        gaussian_trial, gaussian = model.predict(inputs[held]), model.predict(inputs[new])
        tau = max(
            (metrics.model_precision(P, scale, len(known), decay / 4) for scale in LENGTH_SCALES),
            key=lambda tau: metrics.log_likelihood(trial, targets[held], tau).mean(),
        )
        band = metrics.conformal(gaussian_trial, targets[held], confidence=LEVEL)
        bands = {
            "E ± zσ/√T": (result.pessimistic, result.optimistic),
            "E ± zσ": (result.mean - Z * result.std, result.mean + Z * result.std),
            "E ± z√(σ² + 1/τ)": metrics.prediction_interval(result, tau, LEVEL),
            "conformal": metrics.conformal(trial, targets[held], confidence=LEVEL)(result),
            "gaussian": metrics.prediction_interval(gaussian, confidence=LEVEL),
            "gaussian, conformal": band(gaussian),
        }
        for key, (low, high) in bands.items():
            inside = (low <= targets[new]) & (targets[new] <= high)
            found[key].append(torch.cat([inside, high - low], 1))
        likelihoods = [
            metrics.log_likelihood(result, targets[new], tau),
            metrics.log_likelihood(gaussian, targets[new]),
        ]
        found["likelihoods"].append(torch.stack(likelihoods, 1))

    means = {key: torch.cat(parts).mean(0).tolist() for key, parts in found.items()}
    print(f"\n{name}, standardised targets")
    print("log-likelihood: {:.3f} with τ, {:.3f} gaussian".format(*means.pop("likelihoods")))
    print(f"{'band at 90%':20}{'inside':>8}{'width':>8}")
    for key, (inside, width) in means.items():
        print(f"{key:20}{inside:8.1%}{width:8.2f}")
    mcdrop.plot.regression_band(gaussian.mean, gaussian, band, targets[new], ax=ax)
    ax.set(xlabel="predicted", ylabel="target, standardised", title=name)


options = common.parser(__doc__).parse_args()
figure = common.figure(10, 3.6)
left, right = figure.subplots(1, 2)
study(
    "Diabetes",
    *load_diabetes(return_X_y=True, scaled=False),
    2 if options.small else 200,
    0.1,
    left,
)
visits = randhie.load_pandas().data.to_numpy(float)[:: 50 if options.small else 1]
study(
    "RAND, log(1 + visits)",
    visits[:, 1:],
    numpy.log1p(visits[:, 0]),
    2 if options.small else 30,
    1e-4,
    right,
)
common.save(figure, options, "regress.png")
