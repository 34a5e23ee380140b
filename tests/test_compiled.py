"""Heads under torch.compile and torch.export."""

import copy
import functools
import itertools
import subprocess
import sys
import types

import pytest
import torch
from spread import (
    Base,
    Net,
    Residual,
    bert,
    chain,
    in_train,
    mean_and_log_variance,
    rows,
    two_heads,
)
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from truth import Custom, assert_same

import mcdrop
from mcdrop import FusedMCHead, MCDropout

pytestmark = pytest.mark.filterwarnings("ignore:mcdrop. this head is not fused, because")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(module, **options):
    return torch.compile(module, backend="aot_eager", **options)


@torch.no_grad()
def test_two_compiled_unfused_heads_keep_their_own_rates():
    first, second = Residual(0.05).eval(), Residual(0.7).eval()
    low, high = (FusedMCHead(net, output="identity", samples=1000) for net in (first, second))
    x = rows()
    mcdrop.predict(compiled(nn.Sequential(low).eval()), x)
    got = mcdrop.predict(compiled(nn.Sequential(high).eval()), x).std.mean()
    expected = torch.stack([in_train(second)(x) for _ in range(1000)]).std(0).mean()
    assert float(got) == pytest.approx(float(expected), rel=0.1)


def test_a_fused_head_with_a_tail_compiles():
    class Module(Base):
        def forward(self, x):
            return self.fc(self.drop(x)) / 2

    net, x = Module().eval(), rows()
    torch.testing.assert_close(compiled(FusedMCHead(net, output="identity", p=0))(x), net(x))


def test_predict_dataset_takes_a_compiled_model():
    model = compiled(nn.Sequential(FusedMCHead(chain(), output="softmax")).eval(), fullgraph=True)
    loader = data.DataLoader(rows(48), batch_size=4)
    assert mcdrop.predict_dataset(model, loader, progress=False).mean.shape == (48, 3)


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


def whole(head):
    return compiled(nn.Sequential(head).eval(), fullgraph=True)


@torch.no_grad()
def test_compiled_chains_of_one_shape_keep_their_own_settings():
    heads = [FusedMCHead(chain(p), output="identity") for p in (0.1, 0.6, 0.1)]
    heads[2].p = 0.3
    for head in heads:
        assert_same(seeded(whole(head), x := rows()), seeded(head, x))


@pytest.mark.parametrize("build", [chain, lambda: Residual().eval()])
def test_new_seeds_and_offsets_need_no_new_compilation(build):
    head, x = FusedMCHead(build(), output="softmax"), rows()
    model = whole(head)
    mcdrop.predict(model, x, seed=0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for call in ({"seed": seed, "row_offset": 4 * seed} for seed in range(3)):
            assert_same(mcdrop.predict(model, x, **call), head.predict(x, **call))


@torch.no_grad()
def test_a_compiled_head_sees_attributes_and_hooks():
    module, x = Custom(lambda m, x: m.b(m.drop(x)) / m.rate).eval(), rows()
    head = FusedMCHead(module, output="identity")
    model = whole(head)
    for change in (
        lambda: None,
        lambda: setattr(module, "rate", 3.0),
        lambda: module.b.register_forward_hook(lambda _, given, y: y + 1),
    ):
        change()
        assert_same(seeded(model, x), seeded(head, x))


@torch.no_grad()
def test_a_compiled_head_moves_its_state_on_once():
    class Running(Base):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total.add_(self.fc(x).sum(0))
            return self.fc(self.drop(x)) + self.total

    head, x = FusedMCHead(Running().eval(), output="identity"), rows()
    eager, model = copy.deepcopy(head), whole(head)
    for _ in range(3):
        torch.testing.assert_close(seeded(model, x), seeded(eager, x))


@pytest.mark.filterwarnings("ignore:mcdrop. this module runs whole")
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, scale: m.b(y) if (y := m.drop(x)).sum() > 0 else -m.b(y),
        lambda m, x, scale: m.b(m.drop(x)) * scale.value,
    ],
)
@torch.no_grad()
def test_what_an_operator_cannot_take_breaks_the_graph_and_is_right(forward):
    module = Custom(None).eval()
    module.forward = functools.partial(forward, module)
    head, args = (
        MCDropout(module, output="identity", samples=5),
        (rows(), types.SimpleNamespace(value=2)),
    )
    assert_same(seeded(compiled(head), *args), seeded(head, *args))
    module.forward = functools.partial(forward, module, scale=args[1])
    assert_same(seeded(compiled(head), args[0]), seeded(head, args[0]))


@torch.no_grad()
def test_several_outputs_and_heads_compile():
    pair = MCDropout(two_heads(mean_and_log_variance), output=("softmax", None))
    model = Net(
        lambda m, x: (m.pair(x[:, :6]), m.single(x)),
        pair=pair,
        single=FusedMCHead(chain(), output="sigmoid"),
    )
    run, x = compiled(model.eval(), fullgraph=True), rows()
    torch.testing.assert_close(seeded(run, x), seeded(model, x))
    assert_same(mcdrop.predict(run, x, seed=1), mcdrop.predict(model, x, seed=1))


@torch.no_grad()
def test_a_whole_transformer_compiles():
    head, ids = MCDropout(bert(), output="softmax", samples=4), torch.randint(1, 30, (2, 5))
    got = seeded(compiled(head, fullgraph=True), input_ids=ids)
    torch.testing.assert_close(got.logits, seeded(head, input_ids=ids).logits)


@torch.no_grad()
def test_a_head_sees_what_the_compiled_code_has_just_saved():
    saved = types.SimpleNamespace(features=torch.zeros(8))

    def forward(m, x):
        saved.features = x.tanh()
        return m.head(x)

    head = FusedMCHead(Custom(lambda m, x: m.b(m.drop(x + saved.features))), output="identity")
    model = Net(forward, head=head).eval()
    run = compiled(model)
    for x in (rows(), rows()):
        torch.testing.assert_close(seeded(run, x), seeded(model, x))


EXPORTED = {
    "a tail": lambda m, x: m.b(m.drop(m.a(x).relu())).mean(1) / 2,
    "a reshape": lambda m, x: m.b(m.drop(x)).view(x.shape[0], -1),
    "a guard": lambda m, x: m.b(F.dropout(x * m.scale, 0.4) if m.training else x),
    "a slice": lambda m, x: m.b(((y := m.drop(x))[:, 0].mul_(2), y)[1]),
    "into the prefix": lambda m, x: ((y := m.a(x))[:, 0].add_(m.drop(x)[:, 1]), y)[1],
    "depth": lambda m, x: m.b(m.drop(x)) * (torch.rand(len(x), 1, 1) < 0.5 if m.training else 1),
    "branches": lambda m, x: m.b((y := m.drop(x)) + m.a(y).mT.transpose(1, 2)[..., :8].add_(1)),
}
RUN = """
import sys, torch, mcdrop
for path in sys.argv[1:]:
    x, expected = torch.load(path + ".pt")
    program = torch.export.load(path).module()
    torch.manual_seed(1)
    torch.testing.assert_close(program(x), expected)
"""
RUN_PACKAGE = """
import torch, torch._inductor, mcdrop
x, expected = torch.load("expected.pt")
program = torch._inductor.aoti_load_package("model.pt2")
torch.testing.assert_close(program(x)[0], expected)
assert not torch.equal(program(x)[1], program(x)[1])
"""


def test_exported_programs_run_in_a_process_that_lacks_the_module(tmp_path):
    paths = []
    for (name, forward), strict in itertools.product(EXPORTED.items(), [False, True]):
        model = nn.Sequential(FusedMCHead(Custom(forward), output="sigmoid", samples=9)).eval()
        shapes = [{0: torch.export.Dim("rows")}]
        program = torch.export.export(
            model, (torch.randn(5, 3, 8),), dynamic_shapes=shapes, strict=strict
        )
        paths.append(tmp_path / f"{name} {strict}.pt2")
        torch.export.save(program, paths[-1])
        torch.save([x := torch.randn(2, 3, 8), seeded(model, x).detach()], f"{paths[-1]}.pt")
    subprocess.run([sys.executable, "-c", RUN, *paths], check=True)


def test_an_aotinductor_package_runs_in_a_process_that_lacks_the_module(tmp_path):
    def forward(m, x):
        pair = mcdrop.predict(m.recorded, x, seed=1), mcdrop.predict(m.plain, x.tanh(), seed=2)
        return [one.std for one in pair], m.plain(x)

    recorded = MCDropout(Custom(EXPORTED["a reshape"]), output="sigmoid", samples=9)
    model = Net(forward, recorded=recorded, plain=FusedMCHead(chain(), output="softmax")).eval()
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(model, (torch.randn(5, 3, 8),), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    with torch.no_grad():
        torch.save([x := torch.randn(2, 3, 8), model(x)[0]], tmp_path / "expected.pt")
    subprocess.run([sys.executable, "-c", RUN_PACKAGE], cwd=tmp_path, check=True)


def test_what_cannot_be_exported_says_why():
    head = MCDropout(
        Custom(lambda m, x: m.b(m.drop(x)) + torch.randint(2, (4,))), output="identity"
    )
    with pytest.raises(RuntimeError, match="cannot be exported, because it draws with `randint`"):
        torch.export.export(head.eval(), (rows(),))
