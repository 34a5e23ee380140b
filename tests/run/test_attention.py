"""The attention kernel against PyTorch in float64, on the masks of the rule."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sequences import assert_as_accurate, scattered, threads

from mcdrop import _native
from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks, rounded
from mcdrop.graph.graph import Drop
from mcdrop.run.attention import Scores, attend
from mcdrop.run.inner_dropout import Dropout, places_of

FIRST_SAMPLE = 3
DROP, MASKS = Drop(rounded(0.3), 5), Masks(torch.tensor(-7), by_rule=True)
LAYOUTS = [Layout(), Layout(row_axis=1), Layout(row_axis=2), Layout(None, has_examples=False)]


def problem(samples, rows, heads, queries, keys, key_width, value_width):
    """A query, a key, a bias and a value."""
    torch.manual_seed(0)
    ends = (queries, key_width), (keys, key_width), (queries, keys), (keys, value_width)
    return [torch.randn(samples, rows, heads, *end) for end in ends]


def in_kernel(weights, value, shape, drop=DROP, masks=MASKS, instruction_set=0):
    """`shape` is that of all samples' weights."""
    output = torch.full((*shape[:-1], value.shape[-1] + 2), torch.nan)
    dropout = Dropout(drop, places_of(drop.layout, shape[1:]), masks, FIRST_SAMPLE)
    attend(weights, value, dropout, output[..., :-2], instruction_set)
    assert output[..., -2:].isnan().all()
    return output[..., :-2]


def in_torch(weights, value, shape, dtype, drop=DROP, masks=MASKS):
    if isinstance(weights, Scores):
        query, key, scale, bias = weights
        scores = query.to(dtype) @ key.to(dtype).mT * scale
        weights = (scores if bias is None else scores + bias).softmax(-1)
    samples = range(FIRST_SAMPLE, FIRST_SAMPLE + shape[0])
    keep = masks.keep(drop.site, drop.rate, samples, shape[1:], drop.layout)
    return weights.to(dtype) * keep / (1 - drop.rate) @ value.to(dtype)


@settings(max_examples=120)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (3, 3, 3, 60, 70, 20, 35))),
    shares=st.tuples(*[st.booleans()] * 4),
    form=st.sampled_from(["plain", "bias", "padding", "weights"]),
    drop=st.sampled_from([Drop(rounded(p), 2, layout=one) for p in (0.5, 0.1) for one in LAYOUTS]),
    masks=st.builds(MASKS._replace, row_offset=st.sampled_from([0, 9]), shared=st.booleans()),
    instruction_set=st.integers(0, len(_native.INSTRUCTION_SETS) - 1),
)
@example((1, 1, 2, 9, 300, 140, 20), (False,) * 4, "bias", DROP, MASKS, 0)
def test_ragged_shapes(sizes, shares, form, drop, masks, instruction_set):
    generator, shape = torch.Generator().manual_seed(sum(sizes)), sizes[:5]
    query, key, bias, value = (
        scattered(x[0] if is_shared else x, generator)
        for x, is_shared in zip(problem(*sizes), shares)
    )
    weights = {
        "plain": Scores(query, key, 0.4),
        "bias": Scores(query, key, 0.4, bias),
        "padding": Scores(query, key, 0.4, bias[..., :1, :1, :]),
        "weights": bias.softmax(-1),
    }[form]
    got = in_kernel(weights, value, shape, drop, masks, instruction_set)
    assert_as_accurate(got, lambda dtype: in_torch(weights, value, shape, dtype, drop, masks))


def test_threads_do_not_change_the_bits():
    query, key, bias, value = problem(4, 5, 3, 50, 40, 12, 12)
    results = []
    for count in (1, 2, 3):
        with threads(count):
            results.append(in_kernel(Scores(query, key, 0.3, bias), value, bias.shape))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("scale", [1e-10, 1.0, 300.0])
def test_scores_that_are_not_finite(scale):
    query, key, bias, value = problem(2, 3, 2, 11, 9, 5, 6)
    bias[..., 4:6] = -torch.inf
    bias[0, 0, 0, 1], bias[0, 0, 0, 2] = -torch.inf, torch.finfo().min
    bias[0, 1, 0, 3, 2], bias[0, 1, 0, 4, 0], bias[0, 1, 0, 5, 8] = torch.inf, torch.nan, torch.nan
    value[1, 0, 0, 4, 1] = torch.nan
    scores = Scores(query, key, scale, bias)
    got = in_kernel(scores, value, bias.shape)
    assert got.isnan().sum() == 4 * 6 + 11
    assert_as_accurate(got, lambda dtype: in_torch(scores, value, bias.shape, dtype))


def test_a_dropped_weight_that_is_nan_stays_so():
    _, _, weights, value = problem(8, 1, 1, 3, 4, 1, 2)
    weights[..., 1, 2] = torch.nan
    assert in_kernel(weights, value, weights.shape).isnan()[..., 1, :].all()


def test_what_the_kernel_cannot_draw_is_refused():
    _, _, weights, value = problem(1, 3, 1, 3, 4, 1, 2)
    with pytest.raises(ValueError, match="cannot draw"):
        in_kernel(weights, value, weights.shape, DROP._replace(alpha=True))
    with pytest.raises(ValueError, match="row_offset"):
        in_kernel(weights, value, weights.shape, masks=MASKS._replace(row_offset=2**32 - 2))
