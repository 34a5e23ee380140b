"""predict_dataset, in one process and in two."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import sequential
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from truth import assert_same

import mcdrop


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 9), mcdrop.FusedMCHead(sequential(9, 0.5, 3), output="softmax")
    ).eval()


def make_data():
    torch.manual_seed(0)
    return TensorDataset(torch.randn(11, 8), torch.randint(3, (11,)))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.fixture
def expected():
    return mcdrop.predict(make_model(), make_data().tensors[0], seed=1)


@pytest.mark.parametrize(
    "load",
    [
        lambda data: DataLoader(data, 4),
        lambda data: DataLoader(data, 3, shuffle=True, drop_last=True),
        lambda data: DataLoader(data.tensors[0], 5, num_workers=1),
        lambda data: DataLoader([{"input": x, "labels": y} for x, y in data], 2),
        lambda data: DataLoader(Stream(data), 6),
        lambda data: data.tensors[0].split(7),
    ],
)
def test_every_row_in_order_whatever_the_batches(device, load, expected):
    got = mcdrop.predict_dataset(make_model().to(device), load(make_data()), seed=1)
    torch.testing.assert_close(got, expected)


def test_a_sampler_that_picks_rows_is_followed():
    model, data = make_model(), make_data()
    got = mcdrop.predict_dataset(model, DataLoader(data, 2, sampler=[7, 1, 4]), seed=1)
    torch.testing.assert_close(got, mcdrop.predict(model, data[[7, 1, 4]][0], seed=1))


def test_results_of_different_shapes_come_as_a_list(capsys):
    got = mcdrop.predict_dataset(make_model(), [torch.randn(2, 5, 8), torch.randn(2, 6, 8)])
    assert [part.mean.shape for part in got] == [(2, 5, 3), (2, 6, 3)]
    assert "batch" in capsys.readouterr().err


def test_an_empty_loader_is_an_error():
    with pytest.raises(ValueError, match="no batch"):
        mcdrop.predict_dataset(make_model(), [])


def test_two_processes(tmp_path, expected):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run([*launcher, Path(__file__).with_name("two_ranks.py"), tmp_path], check=True)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in (0, 1))
    assert_same(first, second)
    for name in ("no group yet", "stream", "padded"):
        torch.testing.assert_close(first[name], expected)
    assert not torch.equal(first["trained"]["1.1.weight"], make_model()[1][1].weight)
