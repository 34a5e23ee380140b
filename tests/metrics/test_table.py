"""The table of behaviours is what separate runs would give, from one pass of the trunk."""

import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mcdrop
from mcdrop import metrics


def loader_of(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=64)


def table_of(model, *tensors, **arguments):
    return metrics.table(model, loader_of(*tensors), seed=3, progress=False, **arguments)


def network(dropout=0.3):
    trunk = nn.Sequential(nn.Linear(6, 16), nn.Softsign())
    head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 7))
    return nn.Sequential(trunk, head).eval()


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("wrap", ["head", "whole", "unfused", "nothing"])
def test_classes(wrap, dropout):
    model, x, calls = network(dropout), torch.randn(150, 6), []
    logits = model(x).detach()
    targets = (logits + 0.1 * torch.randn(150, 7)).argmax(1)
    truth = mcdrop.FusedMCHead(model, output="softmax", p=0.2)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    if wrap == "head":
        model = nn.Sequential(model[0], mcdrop.FusedMCHead(model[1], output="softmax", p=0)).eval()
    elif wrap == "whole":
        model = mcdrop.FusedMCHead(model, output="softmax", p=0.2)
    elif wrap == "unfused":
        model = mcdrop.MCDropout(InADictionary(model).eval(), output="softmax", p=0.2)
    plain, *rows = table_of(model, x, targets, output="softmax" if wrap == "nothing" else None)
    assert len(calls) == 3

    assert plain.values == {
        f"top-{k} error": metrics.top_k_error(logits, targets, k) for k in (1, 3, 5)
    }
    assert [row[:3] for row in rows[:4]] == [
        *((name, 10, 0.1) for name in ("mean", "optimistic", "pessimistic")),
        ("mean", 10, 0.5),
    ]
    assert len(rows) == 12
    for row in rows:
        truth.p = row.p
        scores = getattr(truth.predict(x, samples=row.samples, seed=3), row.behavior)
        misses = [metrics.top_k_misses(one, targets) for one in (scores, logits)]
        assert row.values["top-1 error"] == misses[0].double().mean()
        assert row.p_values["top-1 error"] == metrics.permutation_test(*misses)


class InADictionary(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return {"logits": self.inner(x)}


def test_leaving_the_kernel_is_not_silent():
    with pytest.warns(UserWarning, match="no kernel for torch.float64"):
        table_of(network().double(), torch.randn(4, 6).double(), torch.arange(4), output="softmax")


def test_labels_of_pixels():
    module = nn.Sequential(nn.Dropout(0.5), nn.Conv2d(5, 3, 1)).eval()
    x, targets = torch.randn(70, 5, 4, 3), torch.rand(70, 3, 4, 3) < 0.4
    head = mcdrop.FusedMCHead(module, output="sigmoid", samples=20)
    plain, mean, *_ = table_of(head, x, targets, samples=20, p=0.5)
    for row, scores in [(plain, module(x)), (mean, head.predict(x, seed=3).mean)]:
        assert row.values == {"mAP": pytest.approx(metrics.mean_average_precision(scores, targets))}


def test_regression_and_the_printed_form():
    module, x = nn.Sequential(nn.Dropout(), nn.Linear(1, 1)).eval(), torch.randn(99, 1)
    targets = module(x).detach()[:, 0] + 1
    lines = str(table_of(module, x, targets, output="identity", samples=[4], p=[0.5])).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert cells[0] == ["behaviour", "T", "p", "mean squared error"]
    assert cells[2] == ["plain", "", "", "1"]
    assert cells[5][:3] == ["pessimistic", "4", "0.5"]
    assert cells[5][3].endswith("(P<0.001)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": "softmax", "p": [0.1, 0]}, "p is 0"),
        ({"output": "softmax", "samples": []}, "samples is empty"),
        ({"output": "softmax"}, "no targets"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        table_of(network(), torch.randn(4, 6), **arguments)


def test_a_model_without_a_head_needs_an_output():
    with pytest.raises(ValueError, match="output is required"):
        table_of(network(), torch.randn(4, 6), torch.arange(4))


def test_the_tables_plain_row_is_the_plain_networks_precision():
    net, x = nn.Sequential(nn.Dropout(), nn.Linear(8, 3)).eval(), torch.randn(200, 8)
    targets = (net(x) + 0.3 * torch.randn(200, 3) > 0.8).float()
    loader = DataLoader(TensorDataset(x * 40, targets), 64)
    table = mcdrop.metrics.table(net, loader, samples=2, p=0.1, output="sigmoid", progress=False)
    expected = average_precision_score(targets, net(x * 40).detach())
    assert table[0].values["mAP"] == pytest.approx(expected, abs=0.01)


class After(nn.Module):
    def __init__(self, output, function):
        super().__init__()
        self.head = mcdrop.FusedMCHead(network()[1], output=output)
        self.function = function

    def forward(self, x):
        return self.function(self.head(x))


@pytest.mark.parametrize(
    ("output", "harmless", "harmful", "targets"),
    [
        ("identity", torch.clone, lambda y: y * 10 + 50, torch.zeros(20, 7)),
        ("softmax", lambda y: y.softmax(1), lambda y: y + torch.arange(7), torch.zeros(20)),
        ("sigmoid", lambda y: y.sigmoid() * torch.arange(7), torch.neg, torch.ones(20, 7)),
    ],
)
def test_a_model_that_changes_its_heads_scores_is_refused(output, harmless, harmful, targets):
    x = torch.randn(20, 16)
    assert len(table_of(After(output, harmless).eval(), x, targets, samples=2, p=0.1)) == 4
    with pytest.raises(ValueError, match="wrap the whole model"):
        table_of(After(output, harmful).eval(), x, targets, samples=2, p=0.1)


def test_ignored_tokens_and_picked_inputs():
    model, x, targets = network(), torch.randn(70, 5, 6), torch.randint(7, (70, 5))
    targets[torch.rand(70, 5) < 0.5] = -100
    settings = {"output": "softmax", "samples": 2, "p": 0.1, "ignore_index": -100}
    plain = table_of(model, targets, x, inputs=1, **settings)[0]
    wrong = (model(x).argmax(-1) != targets)[targets >= 0]
    assert plain.values["top-1 error"] == pytest.approx(wrong.double().mean())
