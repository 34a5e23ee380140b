"""A head is an ordinary torch module, whether it is fused or not."""

import copy
import io
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from cases import Case, sequential
from torch import nn
from truth import assert_same

import mcdrop
from mcdrop import FusedMCHead, MCDropout
from mcdrop.capture.passes import Arguments
from mcdrop.graph.text import to_text
from mcdrop.run import ops


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(8, 8), sequential(8, 0.3, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.inner(x).sin())


@pytest.fixture(params=["fused", "network"])
def head(request, device):
    torch.compiler.reset()
    if request.param == "network":
        return MCDropout(Residual().to(device), output="softmax", samples=10).eval()
    module = sequential(8, "batch_norm", 20, "relu", 0.3, "layer_norm", 4).to(device)
    return FusedMCHead(module, output="softmax", samples=10).eval()


@pytest.fixture
def x(device):
    return torch.randn(5, 8, device=device)


def seeded(function, x):
    torch.manual_seed(1)
    return function(x)


def dropout_of(head):
    return next(layer for layer in head.modules() if isinstance(layer, nn.Dropout))


@pytest.mark.parametrize("draws", [False, True])
def test_opcheck(device, draws):
    head, x = Case((3, 8), (9, "gelu", 0.3, 4)).build(device=device)
    call = Arguments((x.requires_grad_(),), {})
    route, _ = head._engine.direct_route(head.requires_grad_()._module, head._settings, call)
    masks, request = head._masks(call, 1, 0), head._request(None, draws)
    arguments = ops.arguments_of(to_text(route.graph), route.tensors, masks, request)
    assert set(torch.library.opcheck(torch.ops.mcdrop.sample, arguments).values()) == {"SUCCESS"}


def test_compile_with_a_dynamic_batch(head, x):
    model = torch.compile(nn.Sequential(head).eval(), fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fallback_random=True), torch.no_grad():
        assert not torch.equal(model(x), model(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (x, x[:3].clone(), x.repeat(4, 1)):
                torch.testing.assert_close(seeded(model, rows), seeded(head, rows))
        torch.testing.assert_close(mcdrop.predict(model, x, seed=2), head.predict(x, seed=2))


def test_a_compiled_head_sees_changes(head, x):
    predict = torch.compile(head.predict, fullgraph=True, backend="aot_eager")
    for change in (
        lambda: None,
        lambda: setattr(dropout_of(head), "p", 0.6),
        lambda: setattr(dropout_of(head), "p", 0.1),
        lambda: setattr(head, "samples", 7),
        lambda: setattr(head, "p", 0.5),
        lambda: setattr(
            head, list(head._modules)[-1], sequential(20 if head.fused else 8, 3).to(x)
        ),
    ):
        change()
        assert_same(predict(x, seed=1), head.predict(x, seed=1))


def test_compiled_gradients(head, x):
    inputs = [x.requires_grad_(), *head.parameters()]
    got, expected = (
        torch.autograd.grad(predict(x, seed=1).std.sum(), inputs)
        for predict in (
            torch.compile(head.predict, fullgraph=True, backend="aot_eager"),
            head.predict,
        )
    )
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export(head, x, strict):
    model = nn.Sequential(head).eval()
    exported = torch.export.export(
        model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict
    )
    torch.export.save(exported, file := io.BytesIO())
    run = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert not torch.equal(run(x), run(x))
    torch.testing.assert_close(seeded(run, x[:3]), seeded(head, x[:3]))


def test_autocast(head, x):
    expected = head.predict(x, seed=1)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert head(x).dtype == torch.bfloat16
        got = head.predict(x, seed=1)
    assert not torch.equal(got.mean, expected.mean)
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0)
    got.std.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in head.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))])
def test_a_copy_is_independent(head, x, clone):
    expected, other = head.predict(x, seed=1), clone(head)
    assert_same(torch.compile(other.predict, fullgraph=True, backend="eager")(x, seed=1), expected)
    dropout_of(other).p = 0.1
    next(other.parameters()).data.mul_(2)
    assert_same(head.predict(x, seed=1), expected)
    assert_same(
        other.predict(x, seed=1),
        type(head)(other._module, output="softmax", samples=10).predict(x, seed=1),
    )


def test_safetensors_and_functional_call(head, x, tmp_path):
    safetensors.torch.save_model(head, tmp_path / "head")
    expected, other = seeded(head, x), copy.deepcopy(head)
    for weight in other.parameters():
        weight.data.zero_()
    assert_same(
        seeded(lambda x: torch.func.functional_call(other, head.state_dict(), x), x), expected
    )
    safetensors.torch.load_model(other._module, tmp_path / "head")
    assert_same(seeded(other, x), expected)


def test_threads_share_a_head(head, x):
    model = nn.Sequential(head).eval()
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda seed: mcdrop.predict(model, x, seed=seed), range(32)))
    assert_same(got, [head.predict(x, seed=seed) for seed in range(32)])


def test_training_through_a_head_is_training_the_module(head, x):
    plain = copy.deepcopy(head._module)
    for model in (head.train(), plain.train()):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seeded(model, x).square().sum().backward()
        optimizer.step()
    assert_same(head.state_dict(), plain.state_dict())


def test_attributes_and_items_reach_the_module():
    module = sequential(8, 0.5, 4)
    head = FusedMCHead(module, output="softmax")
    assert (len(head), list(head), head[1]) == (2, list(module), module[1])
    head[1] = nn.Linear(8, 3)
    head.append(nn.Linear(3, 6))
    assert head.predict(torch.randn(2, 8)).mean.shape == (2, 6)
    del head[2]
    head.append(nn.Linear(3, 7))
    assert list(head.parameters()) == list(module.parameters())
    linear = FusedMCHead(module[1], output="softmax", p=0.1)
    linear.note = "mine"
    assert linear
    assert (linear.in_features, module[1].note) == (8, "mine")


def test_repr(head):
    assert "samples=10" in repr(head)
    assert "fused=True" in repr(head)
    assert "Dropout(p=0.3" in repr(head)


def test_data_parallel_is_refused(head):
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        head._replicate_for_data_parallel()


@pytest.mark.parametrize("kind", [FusedMCHead, MCDropout])
@pytest.mark.parametrize("rows", [1, 64])
def test_ctrl_c_ends_a_long_call(kind, rows):
    head = kind(sequential(512, 0.5, 512, 0.5, 10), output="softmax", samples=2**30)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        head.predict(torch.randn(rows, 512))  # hours of work
    signal.signal(signal.SIGINT, before)
    assert head.predict(torch.randn(rows, 512), samples=5).std.all()
