"""Calls that take a known course. The truth is a new head, or the module's own forward."""

import queue
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from truth import Custom, assert_same, assert_samples

from mcdrop import MCDropout

SETTINGS = {"scale": 1.0}
ELSEWHERE = queue.SimpleQueue()


def rows(count=3):
    return torch.randn(count, 8)


def settled(forward, call=MCDropout.sample, **settings):
    """A head that has learnt all it can about calls on three rows, and its module."""
    module = Custom(forward).eval()
    head = MCDropout(module, **{"output": "identity", "samples": 4} | settings)
    for _ in range(4):
        call(head, rows())
    return head, module


def two_layers(m, x):
    return m.b(m.drop(m.a(x).relu_()).sin() * SETTINGS["scale"])


class Counter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.linear:
            self.shapes.append(tuple(args[0].shape))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("call", [MCDropout.predict, MCDropout.__call__])
def test_the_pass_computes_only_the_prefix(call, grad):
    with torch.set_grad_enabled(grad):
        head, _ = settled(two_layers, call)
        with Counter() as counter:
            call(head, rows())
    assert counter.shapes.count((3, 8)) == 1


CHANGES = {
    "a weight": lambda m, _: m.b.weight.data.mul_(2),
    "a new weight": lambda m, _: setattr(m.a, "weight", nn.Parameter(torch.randn(8, 8))),
    "other sizes": lambda m, _: [setattr(x, "data", x.data[:2]) for x in m.b.parameters()],
    "a rate": lambda m, _: setattr(m.drop, "p", 0.6),
    "a global": lambda _, patch: patch.setitem(SETTINGS, "scale", 3.0),
    "a hook": lambda m, _: m.b.register_forward_hook(lambda _, __, y: y + 1),
    "a patched class": lambda _, patch: patch.setattr(
        nn.Linear, "forward", lambda self, x: -functional.linear(x, self.weight)
    ),
    "a patched function": lambda _, patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_nothing_goes_stale(name, monkeypatch):
    head, module = settled(two_layers)
    CHANGES[name](module, monkeypatch)
    assert_samples(head, rows(), module)


@torch.no_grad()
def test_a_change_of_dtype_shows():
    head, module = settled(lambda m, x: m.b(m.drop(x.to(m.b.weight.dtype))))
    module.double()
    assert head.sample(rows()).dtype is torch.float64


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.drop(x)) if x[0, 0] < 50 else m.b(m.drop(x).sin()),
        lambda m, x: m.b(m.drop(x)) * x.max().item(),
        lambda m, x: m.b(m.drop(x[x[:, 0] < 50])),
        lambda m, x: (y := m.b(m.drop(x))[x[:, 0] < 50]).sum(0, keepdim=True) / len(y),
        lambda m, x: m.b(m.drop(x)).repeat_interleave(1 + (x[:, 0] > 50), 0),
        lambda m, x: (y := m.b(m.drop(x)))[x[:, 0] < 50, y[:1].argmax(1)][:, None],
        lambda m, x: [m.b(y := m.drop(x)), m.b(y + 1)][int(x[0, 0] > 50)],
    ],
    ids=[
        "a branch",
        "a number",
        "a shape",
        "a mask",
        "counts",
        "a mask and an index",
        "another output",
    ],
)
@torch.no_grad()
def test_a_course_that_depends_on_values(forward):
    head, module = settled(forward)
    x = rows()
    x[0, 0] = 60
    assert_samples(head, x, module)
    assert_samples(head, rows(), module)


def keeps_it(m, x):
    m.kept = m.a(m.drop(x))
    return m.b(m.kept)


def sends_it_away(m, x):
    ELSEWHERE.put(y := m.a(m.drop(x)))
    return m.b(y)


@torch.no_grad()
def test_what_the_module_hands_on_has_its_values():
    x = rows()
    head, module = settled(keeps_it)
    head.sample(x)
    assert_same(module.kept, module.a(x))

    head, module = settled(sends_it_away)
    head.sample(x)
    assert_same([ELSEWHERE.get() for _ in range(ELSEWHERE.qsize())][-1], module.a(x))

    head, module = settled(lambda m, x: (m.b(y := m.a(m.drop(x))), y[0]), MCDropout.__call__)
    assert_same(head(x)[1], module.a(x)[0])


@torch.no_grad()
def test_a_pass_that_strays_is_undone():
    def forward(m, x):
        if x[0, 0] > 50:
            m.rate += 1
        return m.b(m.drop(x))

    head, module = settled(forward)
    head.sample(torch.full((3, 8), 60.0))
    assert module.rate == 1.2


def test_gradients_are_those_of_a_first_call():
    head, module = settled(two_layers, MCDropout.predict)
    x, weights = rows(), list(module.parameters())
    ours, first = (
        torch.autograd.grad(one.predict(x, seed=1).optimistic.sum(), weights)
        for one in (head, MCDropout(module, output="identity", samples=4))
    )
    assert_same(ours, first)


@torch.no_grad()
def test_threads_follow_one_course_together():
    head, _ = settled(two_layers)
    inputs, found = [rows() for _ in range(40)], {}

    @torch.no_grad()
    def work(indices):
        found.update({index: head.sample(inputs[index], seed=1) for index in indices})

    threads = [threading.Thread(target=work, args=[range(i, 40, 4)]) for i in range(4)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert_same([found[i] for i in range(40)], [head.sample(x, seed=1) for x in inputs])


@torch.no_grad()
def test_a_value_that_is_kept_only_later_has_its_values():
    switch = queue.SimpleQueue()  # whose contents no saved state has

    def forward(m, x):
        y = m.a(m.drop(x))
        if not switch.empty():
            m.kept = y
        return m.b(y)

    (head, module), x = settled(forward), rows()
    switch.put(True)
    head.sample(x)
    assert_same(module.kept, module.a(x))
