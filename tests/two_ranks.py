"""Run by test_dataset.py under torchrun. Each rank saves what it got."""

import os
import sys

import torch
from test_dataset import Stream, Watchful, make_data, make_model
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import mcdrop

rank, model, data = int(os.environ["RANK"]), make_model(), make_data()
torch.manual_seed(rank)
got = {"no group yet": mcdrop.predict_dataset(model, DataLoader(data, 4), seed=1)}
got["unseeded"] = mcdrop.predict_dataset(model, DataLoader(data, 100))
got["stream"] = mcdrop.predict_dataset(model, DataLoader(Stream(data), 5), seed=1)
got["subclass"] = mcdrop.predict_dataset(model, Watchful(data, 3, shuffle=True), seed=1)
got["draws"] = mcdrop.sample_dataset(model, DataLoader(data, 4), seed=1)
got["picks"] = {
    method: mcdrop.acquire(model, DataLoader(data, 3, shuffle=True), 4, method=method, seed=1)
    for method in ("bald", "power_bald", "batch_bald")
}
shared = nn.parallel.DistributedDataParallel(model)
padded = DataLoader(data, 3, sampler=DistributedSampler(data))
got["padded"] = mcdrop.predict_dataset(shared.eval(), padded, seed=1)

optimizer = torch.optim.SGD(shared.train().parameters(), 0.1)
for x, y in padded:
    optimizer.zero_grad()
    nn.functional.cross_entropy(shared(x), y).backward()
    optimizer.step()
got["trained"] = model.state_dict()
torch.save(got, f"{sys.argv[1]}/{rank}.pt")
