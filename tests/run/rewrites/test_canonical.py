import itertools
import random

import pytest
import torch
from rewriting import Function, names, rewritten
from torch import nn
from torch.nn import functional

from mcdrop.graph.batched import View
from mcdrop.graph.call import Call
from mcdrop.run.rewrites.canonical import canonical
from mcdrop.run.rewrites.views import composed

SHIFT = torch.linspace(-1, 1, 6)
SPELLINGS = {
    "reshapes": lambda y: y.flatten(1).unsqueeze(0).contiguous().view(-1, 5).squeeze(),
    "permutations": lambda y: (
        y.mT.movedim(destination=0, source=2).permute(3, 0, -2, 1).swapaxes(0, 1)
    ),
    "indices": lambda y: y[None, -1, ..., 1:-1][:, :, -2],
    "an index past the end": lambda y: y[:, 1:99],
    "select and narrow": lambda y: y.select(-2, -1).narrow(dim=1, start=-3, length=2),
    "unbind": lambda y: y.unbind(2)[3] * y.unbind(dim=2)[1],
    "uneven chunks": lambda y: torch.cat(y.chunk(2, -2)[::-1], axis=2),
    "split": lambda y: y.split([1, 3], 1)[1] + y.split(1, dim=1)[2],
    "stack": lambda y: torch.stack([y[0, 0, 0], SHIFT, y[1, 1, 1]], -1),
    "broadcasting": lambda y: (1 - y[0, 0, 0]) / SHIFT.view(6, 1, 1).exp() + y[0, 0],
    "choices": lambda y: torch.where(y > 0, y, SHIFT).masked_fill(SHIFT > 0.5, 2).clamp(max=y[0]),
    "softmax": lambda y: y.softmax(1) + functional.log_softmax(y, dim=-2),
    "reductions": lambda y: y.mean((0, -1)) + y.sum(1, keepdim=True).amax(dim=[0, 3]),
    "products": lambda y: (y @ y[0, 0].mT) @ torch.ones(7, 1, 1, 5, 2),
    "norms": lambda y: functional.layer_norm(y, [5, 6]) + functional.group_norm(y, 2),
    "instance norm": lambda y: functional.instance_norm(y),
    "pools": lambda y: functional.avg_pool2d(functional.max_pool2d(y, 2, 1), 2),
    "padding": lambda y: functional.pad(y, (1, 2, 0, 1), "reflect"),
    "expand": lambda y: y[:, :1].expand(2, 3, 4, 5, 6) + y[0, 0, 0].expand_as(y),
    "an empty cache": lambda y: torch.cat([torch.tensor([]), y], -2),
    "addmm": lambda y: torch.addmm(SHIFT, y.view(-1, 6), SHIFT.outer(SHIFT)),
    "casts": lambda y: (y.double() * 3).to(torch.float32).detach(),
    "in place": lambda y: functional.leaky_relu_(y + 1, 0.2),
}
# The canonical form of each would mix samples, or change a dtype.
LEFT_TO_VMAP = {
    "a step": lambda y: y[:, ::2],
    "a list": lambda y: y[:, [0, 2]],
    "a flag": lambda y: y[True],
    "a scalar": lambda y: y.sum().double() * SHIFT,
    "a vector": lambda y: y @ SHIFT,
    "no examples": lambda y: functional.max_pool2d(y[0], 2),
    "padded examples": lambda y: functional.pad(y[0, 0], (0, 0, 1, 1)),
    "batch statistics": lambda y: functional.batch_norm(y, None, None, training=True),
    "a bias for each row": lambda y: functional.linear(y[0, 0], torch.eye(6), torch.eye(5, 6)),
    "sampled weights": lambda y: functional.linear(y, y[0, 0]),
}


def calls_after_canonical(function):
    module = Function(lambda m, x: function(m.drop(x)))
    draft = rewritten(module, torch.randn(3, 4, 5, 6), canonical)
    return [node for node in draft.sampled_nodes() if isinstance(node.operation, Call)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_become_batched_operations(name):
    assert not calls_after_canonical(SPELLINGS[name])


@pytest.mark.parametrize("name", LEFT_TO_VMAP)
def test_the_rest_stays_a_call(name):
    assert calls_after_canonical(LEFT_TO_VMAP[name])


def test_autocast_casts_a_weight_once():
    module = Function(lambda m, x: m.a(m.drop(x)).relu(), a=nn.Linear(8, 4))
    with torch.autocast("cpu"):
        draft = rewritten(module, torch.randn(3, 8), canonical)
    assert names(draft) == ["Drop", "to", "linear", "relu"]
    assert not any(node.autocast for node in draft.nodes())


def test_composed_views_do_what_both_do():
    generator, x, merged = random.Random(0), torch.arange(72), 0

    def shape():
        factors = generator.sample([1, 2, 2, 2, 3, 3], 6)
        cuts = sorted([0, *generator.sample(range(1, 6), generator.randint(0, 3)), 6])
        return tuple(int(torch.tensor(factors[a:b]).prod()) for a, b in itertools.pairwise(cuts))

    def view():
        split = shape()
        return View(split, tuple(generator.sample(range(len(split)), len(split))), shape())

    def seen(view, x):
        return x.reshape(view.split).permute(view.order).reshape(view.shape)

    for first, second in ((view(), view()) for _ in range(300)):
        if both := composed(first, second):
            merged += not first.keeps_order
            assert torch.equal(both.run([x], [False], None)[0], seen(second, seen(first, x)))
    assert merged > 50


@pytest.mark.parametrize(
    ("ending", "stays"),
    [
        (lambda y: y.softmax(1).mT, False),
        (lambda y: y.log_softmax(-1)[None], False),
        (lambda y: y.sigmoid().flatten(), False),
        (lambda y: y.softmax(-1, dtype=torch.float64), True),
    ],
)
def test_the_moments_take_over_an_ending(ending, stays):
    module = Function(lambda m, x: ending(m.a(m.drop(x))), a=nn.Linear(8, 4))
    draft = rewritten(module, torch.randn(3, 5, 8), output=None)
    assert bool(draft.meanings[0].ending) == stays
