import pytest
import torch
from rewriting import Function, names, rewritten
from torch import nn
from torch.nn import functional

from mcdrop.run.rewrites import shares
from mcdrop.run.rewrites.channels import channel_masks_as_products, late_channel_masks
from mcdrop.run.rewrites.joins import split_at_joins
from mcdrop.run.rewrites.skipping import convolutions_in_kernel
from mcdrop.run.rewrites.upsampling import folded_upsampling

each_rank = pytest.mark.parametrize("axes", [1, 2, 3])


def maps(axes, channels=6):
    return torch.randn(3, channels, *[9, 8, 7][:axes])


def layer(name, axes, *args, **kwargs):
    return getattr(nn, f"{name}{axes}d")(*args, **kwargs)


@each_rank
def test_what_commutes_with_a_channel_mask_runs_once(axes):
    parts = [layer("MaxPool", axes, 2), nn.LeakyReLU(0.1), nn.Upsample(scale_factor=1.5)]
    parts += [nn.GELU(), nn.Tanh(), nn.ELU(0.5), nn.SELU(), nn.CELU(), nn.SiLU(), nn.Mish()]
    parts += [nn.Hardswish(), nn.ReLU6(), layer("ZeroPad", axes, 1), layer("AvgPool", axes, 2)]
    module = nn.Sequential(layer("Dropout", axes, 0.4), *parts)
    assert names(rewritten(module, maps(axes), late_channel_masks)) == ["Drop"]


@pytest.mark.parametrize(
    "after",
    [
        nn.Hardtanh(0.5, 1),
        nn.ConstantPad2d(1, 0.5),
        nn.GroupNorm(2, 6),
        Function(lambda _, x: x.mean(1)),
    ],
    ids=["no zeros", "padding with a constant", "norm", "mean of channels"],
)
def test_the_rest_stays_after_it(after):
    draft = rewritten(nn.Sequential(nn.Dropout2d(), after), maps(2), late_channel_masks)
    assert names(draft)[0] == "Drop"
    assert len(names(draft)) > 1


def test_a_mask_moves_to_the_smaller_of_two_sampled_tensors():
    parts = nn.Dropout(), nn.Dropout2d(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
    draft = rewritten(nn.Sequential(*parts), maps(2), late_channel_masks, channel_masks_as_products)
    assert [name for name in names(draft) if name not in ("Drop", "View")] == [
        "max_pool2d",
        "mul",
        "interpolate",
    ]


def test_nan_survives_a_late_mask():
    x = maps(2)
    x[0, :, 0, 0] = torch.nan
    rewritten(nn.Sequential(nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(6, 4, 3)), x)


@each_rank
@pytest.mark.parametrize(
    "settings",
    [{}, {"padding": "same", "bias": False}, {"stride": 2, "padding": 2, "dilation": 2}],
    ids=str,
)
def test_shares(axes, settings, monkeypatch):
    monkeypatch.setattr(shares, "CALLS_COST", 0)
    module = nn.Sequential(layer("Dropout", axes), layer("Conv", axes, 6, 5, 3, **settings))
    draft = rewritten(module.double(), maps(axes).double(), shares.convolutions_by_shares)
    assert "SumOfShares" in names(draft)


@pytest.mark.parametrize(
    ("convolution", "side", "samples"),
    [
        (nn.Conv2d(32, 32, 3), 32, 2),
        (nn.Conv2d(32, 32, 1), 32, 100),
        (nn.Conv2d(32, 32, 3, groups=2), 32, 100),
        (nn.Conv2d(32, 64, 3), 72, 100),
    ],
    ids=["few samples", "no window", "groups", "too large"],
)
def test_shares_are_taken_only_where_they_pay(convolution, side, samples):
    module = nn.Sequential(nn.Dropout2d(), convolution).double()
    x = torch.randn(1, 32, side, side, dtype=torch.float64)
    assert "conv2d" in names(rewritten(module, x, shares.convolutions_by_shares, samples=samples))


@each_rank
@pytest.mark.parametrize(
    ("size", "padding", "factor"), [(3, 1, 2), (3, 0, 4), (4, 3, 2), (5, 2, 2)]
)
def test_upsampling_folds_into_a_convolution(axes, size, padding, factor):
    convolution = layer("Conv", axes, 2, 3, size, padding=padding)
    module = nn.Sequential(nn.Dropout(), nn.Upsample(scale_factor=factor), convolution)
    draft = rewritten(module, maps(axes, 2), folded_upsampling)
    assert names(draft) == ["Drop", f"conv_transpose{axes}d"]


@pytest.mark.parametrize(
    ("upsample", "convolution"),
    [
        (nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(6, 3, 3)),
        (nn.Upsample(scale_factor=2.1), nn.Conv2d(6, 3, 3)),
        (nn.Upsample((19, 16)), nn.Conv2d(6, 3, 3)),
        (nn.Upsample(scale_factor=2), nn.Conv2d(6, 3, 3, stride=2)),
        (nn.Upsample(scale_factor=2), nn.Conv2d(6, 3, 3, padding=3)),
    ],
    ids=str,
)
def test_other_upsampling_stays(upsample, convolution):
    module = nn.Sequential(nn.Dropout(), upsample, convolution)
    assert "interpolate" in names(rewritten(module, maps(2), folded_upsampling))


@pytest.mark.parametrize(
    ("weights", "x", "axis"),
    [(nn.Conv2d(18, 4, 3, padding=1), maps(2), 1), (nn.Linear(120, 4), torch.randn(3, 40), -1)],
    ids=["convolution", "linear"],
)
def test_the_share_of_a_skip_runs_once(weights, x, axis):
    module = Function(lambda m, x: m.a(torch.cat([x.exp(), m.drop(x), x], axis)), a=weights)
    draft = rewritten(module, x, split_at_joins)
    assert len(names(draft)) == 3
    assert "Concatenate" not in names(draft)


def test_a_join_of_positions_is_not_split():
    module = Function(lambda m, x: m.a(torch.cat([m.drop(x), x], 2)), a=nn.Conv2d(6, 4, 3))
    assert "Concatenate" in names(rewritten(module, maps(2), split_at_joins))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.float32, {"SkippingConvolution"}),
        (torch.float64, {"SumOfShares", "conv_transpose2d"}),
    ],
)
def test_all_rewrites_together_on_a_decoder(dtype, expected):
    def forward(m, x):
        low = functional.dropout2d(functional.max_pool2d(x, 4), 0.5, m.training)
        for conv, skip in ((m.a, functional.max_pool2d(x, 2)), (m.b, x)):
            joined = torch.cat([functional.interpolate(low, scale_factor=2), skip], 1)
            low = functional.dropout2d(conv(joined).relu(), 0.5, m.training)
        return low

    module = Function(forward, a=nn.Conv2d(16, 8, 3, padding=1), b=nn.Conv2d(16, 8, 3, padding=1))
    found = names(rewritten(module.to(dtype), torch.randn(2, 8, 32, 32, dtype=dtype)))
    assert expected <= set(found)
    assert not {"conv2d", "Concatenate", "interpolate"} & set(found)


@each_rank
@pytest.mark.parametrize("before", [nn.Identity(), nn.Dropout()], ids=["shared", "sampled"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Conv", {"padding": "same", "dilation": 2}),
        ("Conv", {"stride": 2, "bias": False}),
        ("ConvTranspose", {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
    ids=str,
)
def test_the_kernel_skips_dropped_channels(axes, before, name, settings):
    parts = before, layer("Dropout", axes), layer(name, axes, 6, 16, 3, **settings)
    draft = rewritten(nn.Sequential(*parts), maps(axes), convolutions_in_kernel)
    assert names(draft)[-1:] == ["SkippingConvolution"]
    assert names(draft).count("Drop") == isinstance(before, nn.Dropout)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_dropped_channel_that_is_not_finite_still_shows(bad):
    x = maps(2)
    x[1, 2, 3, 4] = bad
    module = nn.Sequential(nn.Dropout2d(), nn.Conv2d(6, 16, 3))
    assert names(rewritten(module, x, convolutions_in_kernel)) == ["SkippingConvolution"]


def test_a_large_convolution_with_nothing_to_skip_stays_with_torch():
    module, x = nn.Sequential(nn.Dropout(), nn.Conv2d(32, 32, 3)), torch.randn(1, 32, 32, 32)
    assert names(rewritten(module, x, convolutions_in_kernel)) == ["Drop", "conv2d"]
