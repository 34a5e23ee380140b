"""predict_dataset, in one process and in two."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import sequential
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)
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


class Watchful(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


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
        lambda data: data,
        lambda data: Stream(data),
        lambda data: data.tensors[0],
        lambda data: data.tensors[0].numpy(),
        lambda data: DataLoader([{"image": x, "name": "a", "target": y} for x, y in data], 4),
        lambda data: DataLoader([{"input": x, "place": y} for x, y in data], 4),
        lambda data: DataLoader([(x, y, "a") for x, y in data], 4),
        lambda data: DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 4, True)),
        lambda data: Watchful(data, 4, shuffle=True, drop_last=True),
    ],
)
def test_every_row_in_order_whatever_the_batches(device, load, expected):
    got = mcdrop.predict_dataset(make_model().to(device), load(make_data()), seed=1)
    torch.testing.assert_close(got, expected)
    assert got.indices is None or got.indices.tolist() == list(range(11))


def predict(model, loader, **arguments):
    return mcdrop.predict_dataset(model, loader, seed=1, progress=False, **arguments)


def plain(module):
    return mcdrop.MCDropout(module.eval(), output="identity", p=0, samples=2)


@pytest.mark.parametrize("kind", [list, SubsetRandomSampler])
@pytest.mark.parametrize(
    "pool", [[7, 1, 4], torch.tensor([7, 1, 4]), torch.tensor([7, 1, 4]).numpy()]
)
def test_a_sampler_that_picks_rows_is_followed(kind, pool):
    model, data = make_model(), make_data()
    got = predict(model, DataLoader(data, 2, sampler=kind(pool)))
    torch.testing.assert_close(got, mcdrop.predict(model, data[[7, 1, 4]][0], seed=1))
    assert got.indices.tolist() == [7, 1, 4]


def test_draws(device):
    (trunk, head), x = (model := make_model().to(device)), make_data().tensors[0]
    expected = head.sample(trunk(x.to(device)), seed=1, samples=5)
    assert_same(mcdrop.sample(model, x.to(device), seed=1, samples=5), expected)
    assert mcdrop.sample_dataset(model, DataLoader(x, None), samples=5).shape == expected.shape
    got = mcdrop.sample_dataset(model, DataLoader(x, 4), seed=1, samples=5, progress=False)
    torch.testing.assert_close(got, expected.cpu())


@pytest.mark.parametrize("behavior", ["mean", "pessimistic"])
def test_a_second_head_gets_the_same_input_for_draws(behavior):
    first = mcdrop.FusedMCHead(sequential(8, 0.5, 8), output="identity", behavior=behavior)
    model, x = nn.Sequential(first, *make_model()).eval(), make_data().tensors[0]
    draws = mcdrop.sample_dataset(model, x.split(4), seed=1, progress=False)
    for name, prediction in mcdrop.predict(model, x, seed=1).items():
        torch.testing.assert_close(draws[name].mean(0), prediction.mean)


def test_indices_are_no_field_and_survive_copies():
    got = predict(make_model(), make_data())
    assert len(got) == 6
    assert isinstance(got, mcdrop.Prediction)
    for copy in (pickle.loads(pickle.dumps(got)), got._replace(std=got.mean)):
        assert copy.indices.tolist() == list(range(11))
    assert predict(make_model(), Stream(make_data())).indices is None


def test_a_loader_subclass_keeps_its_own_iteration():
    class Normalising(DataLoader):
        def __iter__(self):
            return (x / 255 for x in super().__iter__())

    net, x = sequential(8, 0.5, 3), torch.randn(10, 8) * 255
    got = predict(plain(net), Normalising(x, 4, shuffle=True))
    torch.testing.assert_close(got.mean, net(x / 255))
    assert got.indices.tolist() == list(range(10))


@pytest.mark.parametrize(
    "own",
    [
        lambda loader: loader.dataset.flip(0).split(4),
        lambda loader: list(DataLoader.__iter__(loader))[1:],
    ],
    ids=["reorders", "skips"],
)
def test_a_subclass_that_leaves_its_sampler_has_no_indices(own):
    kind = type("Own", (DataLoader,), {"__iter__": lambda loader: iter(own(loader))})
    net, loader = sequential(8, 0.5, 3), kind(torch.randn(12, 8), 4)
    got = predict(plain(net), loader)
    torch.testing.assert_close(got.mean, net(torch.cat(list(loader))))
    assert got.indices is None


def test_a_loader_that_accelerate_has_sharded(expected):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    loader = prepare(DataLoader(make_data(), 3, shuffle=True), num_processes=2, process_index=1)
    got = predict(make_model(), loader)
    torch.testing.assert_close(got, expected)
    assert got.indices.tolist() == list(range(11))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(8)


def test_workers_are_seeded_by_the_loaders_generator():
    net, data = sequential(8, 0.5, 3), Noisy(torch.zeros(4, 8))
    first, second = (
        DataLoader(data, 4, num_workers=1, generator=torch.Generator().manual_seed(5)) for _ in "12"
    )
    torch.testing.assert_close(predict(plain(net), first).mean, net(next(iter(second))))


@pytest.mark.parametrize("output", ["softmax", "identity"])
def test_unbatched_examples_are_not_joined_end_to_end(output):
    net, x = sequential(8, 0.5, 3).eval(), torch.randn(10, 8)
    head = mcdrop.FusedMCHead(net, output=output, p=0)
    got = predict(head, DataLoader(x, batch_size=None, shuffle=True))
    torch.testing.assert_close(got.mean, net(x).softmax(1) if output == "softmax" else net(x))
    assert got.indices.tolist() == list(range(10))


class Squeezed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_squeezed_batch_of_one_keeps_its_row(size, outputs):
    net, x = Squeezed(*sequential(8, 0.5, outputs)), torch.randn(10, 8)
    torch.testing.assert_close(predict(plain(net), DataLoader(x, size)).mean, net(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = sequential(8, 0.5, 3)

    def forward(self, ids, cache=None, mask=None):
        return self.out(ids if mask is None else ids * mask)


class MaskedSecond(Masked):
    def forward(self, ids, mask=None):
        return super().forward(ids, mask=mask)


class NeedsMask(Masked):
    def forward(self, ids, mask):
        return super().forward(ids, mask=mask)


def masked_batch():
    return torch.randn(4, 8), torch.randint(2, (4, 8)), torch.arange(4)


@pytest.mark.parametrize(
    ("kind", "keys", "inputs"),
    [
        (NeedsMask, None, None),
        (MaskedSecond, None, (0, 1)),
        (MaskedSecond, None, lambda batch: (batch[0], batch[1])),
        (Masked, None, lambda batch: {"ids": batch[0], "mask": batch[1]}),
        (Masked, ("ids", "mask", "labels"), None),
        (Masked, ("ids", "mask", "place"), ("ids", "mask")),
        (Masked, ("tokens", "mask", "place"), ["tokens", "mask"]),
    ],
)
def test_a_mask_reaches_the_model(kind, keys, inputs):
    net, batch = kind(), masked_batch()
    got = predict(plain(net), [dict(zip(keys, batch)) if keys else batch], inputs=inputs)
    torch.testing.assert_close(got.mean, net.out(batch[0] * batch[1]))


@pytest.mark.parametrize(
    "load",
    [
        lambda batch: [batch],
        lambda batch: [batch[:2]],
        lambda batch: [{"ids": batch[0], "attention": batch[1]}],
        lambda batch: [{"tokens": batch[0], "attention": batch[1]}],
        lambda batch: DataLoader(batch[0][:, None], 2, collate_fn=list),
    ],
)
def test_an_ambiguous_batch_asks_for_inputs(load):
    with pytest.raises(ValueError, match="inputs="):
        predict(plain(MaskedSecond()), load(masked_batch()))


@pytest.mark.parametrize(
    ("loader", "inputs", "message"),
    [
        ([masked_batch()], 3, r"inputs has 3, .* \[0, 1, 2\]"),
        ([{"x": 1}], "image", r"inputs has 'image', .* \['x'\]"),
        ([masked_batch()], 0.5, "inputs is 0.5"),
        (7, None, "loader is a int"),
    ],
)
def test_bad_input(loader, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predict(make_model(), loader, inputs=inputs)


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
    for name in ("no group yet", "stream", "padded", "subclass"):
        torch.testing.assert_close(first[name], expected)
    assert first["padded"].indices.tolist() == first["subclass"].indices.tolist() == [*range(11)]
    for method, picks in first["picks"].items():
        assert_same(picks, mcdrop.acquire(make_model(), make_data(), 4, method=method, seed=1))
    torch.testing.assert_close(first["draws"].mean(0), expected.mean)
    assert not torch.equal(first["trained"]["1.1.weight"], make_model()[1][1].weight)
