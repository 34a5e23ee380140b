"""Exported to ONNX and run in onnxruntime, against plain loops in train mode."""

import pytest
import torch
from spread import Net, assert_like, bert, chain, loop, mean_and_log_variance, rows, two_heads
from torch import nn
from truth import Custom

import mcdrop
from mcdrop import FusedMCHead, MCDropout, Prediction

onnxruntime = pytest.importorskip("onnxruntime")


def exported(head, example, fields=lambda result: result[:2], is_dynamic=True, **call):
    """The model's proto, and a function that runs it."""
    model = Net(lambda m, x: fields(mcdrop.predict(m.head, x, **call)), head=head)
    return as_onnx(model, example, is_dynamic)


def as_onnx(model, example, is_dynamic=True):
    shapes = [{0: torch.export.Dim("rows")}] if is_dynamic else None
    program = torch.onnx.export(model.eval(), (example,), dynamic_shapes=shapes, verbose=False)
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    name = session.get_inputs()[0].name
    return program.model_proto, lambda x: list(
        map(torch.tensor, session.run(None, {name: x.numpy()}))
    )


def convolutional():
    layers = nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.ReLU(True), nn.Dropout2d(0.3)
    return nn.Sequential(*layers, nn.Conv2d(6, 4, 3), nn.Flatten(), nn.Dropout(), nn.Linear(16, 3))


def with_views_and_norms():
    def forward(m, x):
        y = torch.cat([m.norm(m.drop(x)), x], 1).view(x.shape[0], 2, 8)
        return m.last(m.other(y).transpose(1, 2)[:, 2:].mean(2) + x[:, :6]).T.contiguous().T

    norms = {"norm": nn.BatchNorm1d(8), "other": nn.LayerNorm(8)}
    return Net(forward, drop=nn.Dropout(0.3), last=nn.Linear(6, 3), **norms)


def recurrent():
    layers = {"rnn": nn.LSTM(4, 8, 2, dropout=0.4), "last": nn.Linear(8, 3)}
    return Net(lambda m, x: m.last(m.rnn(x.transpose(0, 1))[0][-1]), **layers)


NETWORKS = {
    "a chain": (chain, rows),
    "branches": (lambda: Custom(lambda m, x: m.b((y := m.drop(x)).add_(m.a(y)))), rows),
    "views and norms": (with_views_and_norms, rows),
    "noise": (lambda: Custom(lambda m, x: m.b(m.drop(x) + torch.randn_like(x))), rows),
    "convolutions": (convolutional, lambda n: torch.randn(n, 2, 6, 6)),
    "an LSTM": (recurrent, lambda n: torch.randn(n, 5, 4)),
    "BERT": (
        lambda: Net(lambda m, x: m.bert(x).logits, bert=bert()),
        lambda n: torch.randint(1, 30, (n, 5)),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_new_batch_size_has_the_statistics_of_a_loop(name):
    build, inputs = NETWORKS[name]
    module, x = build().eval(), inputs(7)
    proto, run = exported(MCDropout(module, output="softmax", samples=500), inputs(3))
    assert {opset.domain for opset in proto.opset_import} == {""}
    assert "Loop" in {node.op_type for node in proto.graph.node}
    mean, std = run(x)
    assert_like(Prediction(mean, std, mean, mean), loop(module, lambda m: m(x).softmax(-1)))
    assert not torch.equal(run(x)[0], mean)
    assert run(x[:1])[0].shape == module(x[:1]).shape


@pytest.mark.parametrize("samples", [100, 300])
def test_all_fields_follow_from_the_share_of_kept_units(samples):
    module = nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False))
    nn.init.ones_(module[1].weight)
    x = torch.linspace(0.5, 2, 50)[:, None]
    _, run = exported(FusedMCHead(module, output="sigmoid", samples=samples), x, tuple, False)
    got, high = Prediction(*run(x)), (2 * x).sigmoid()
    share = ((got.mean - 0.5) / (high - 0.5) * samples).round() / samples
    mean, std = 0.5 + share * (high - 0.5), (share * (1 - share)).sqrt() * (high - 0.5)
    entropy, of_high, of_half = (
        torch.distributions.Bernoulli(p).entropy() for p in (mean, high, torch.tensor(0.5))
    )
    margin = 2.5758293 * std / samples**0.5
    information = entropy - share * of_high - (1 - share) * of_half
    expected = mean, std, mean + margin, mean - margin, entropy, information
    torch.testing.assert_close(tuple(got), expected)
    assert float(share.std()) == pytest.approx(0.5 / samples**0.5, rel=0.3)
    assert not torch.equal(run(x)[0], got.mean)


def test_a_model_with_a_head_returns_its_usual_scores():
    model = nn.Sequential(nn.Linear(8, 8), FusedMCHead(chain(), output="softmax", samples=128))
    [scores] = as_onnx(model, rows())[1](x := rows(6))
    draws = loop(model, lambda m: m(x).softmax(-1))
    assert ((scores.exp() - draws.mean(0)).abs() < 4 * draws.std(0) / 100**0.5).all()


def test_shared_masks_and_a_gaussian():
    head = MCDropout(
        two_heads(mean_and_log_variance), output="gaussian", samples=500, shared_masks=True
    )
    _, run = exported(head, torch.randn(3, 6), lambda r: (r.std, r.aleatoric_std))
    std, noise = run(x := torch.randn(1, 6).expand(4, 6))
    torch.testing.assert_close(std, std[:1].expand(4, 3))
    torch.testing.assert_close(std, loop(head, lambda m: m(x)[0]).std(0), rtol=0.2, atol=0)
    expected = loop(head, lambda m: m(x)[1].exp()).mean(0).sqrt()
    torch.testing.assert_close(noise, expected, rtol=0.05, atol=0)


def test_without_dropout_it_is_the_module_with_no_spread():
    module = Custom(lambda m, x: m.b(m.drop(x)).masked_fill(x[:, :4] > 1, -torch.inf)).eval()
    mean, std = exported(MCDropout(module, output="identity", samples=300, p=0), rows())[1](
        x := rows(9)
    )
    torch.testing.assert_close(mean, module(x))
    assert not std.any()


def test_the_draws():
    head = FusedMCHead(nn.Sequential(nn.Linear(8, 3), nn.Dropout(0.25)), output="identity")
    [draws] = as_onnx(Net(lambda m, x: m.head.sample(x), head=head), rows())[1](x := rows(9))
    torch.testing.assert_close(draws, (draws != 0) * head[0](x) / 0.75)
    assert float((draws == 0).float().mean()) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("forward", "call", "cause"),
    [
        (lambda m, x: m.b(m.drop(x)) + torch.randint(2, (4,)), {}, "draws with `randint`"),
        (lambda m, x: m.b(m.drop(x)), {"seed": 1}, "cannot follow a seed"),
        (lambda m, x: m.b(m.drop(x)), {"tolerance": 0.1}, "tolerance"),
    ],
)
def test_what_cannot_be_exported_says_why(forward, call, cause):
    with pytest.raises(torch.onnx.OnnxExporterError, match=cause):
        exported(MCDropout(Custom(forward), output="identity"), rows(), **call)


def test_an_exported_program_is_refused():
    program = torch.export.export(FusedMCHead(chain(), output="softmax"), (rows(),))
    with pytest.raises(torch.onnx.OnnxExporterError, match="the model itself"):
        torch.onnx.export(program, verbose=False)
