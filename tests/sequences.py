"""What the tests of the recurrence and attention kernels share."""

import contextlib

import torch

import mcdrop

EPSILON = torch.finfo(torch.float32).eps


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_as_accurate(got, compute):
    """`compute(dtype)` is PyTorch's result. Ours may be off by 4 times its error in float32, which
    counts as at least two roundings."""
    true, theirs = compute(torch.float64), compute(torch.float32)
    assert got.shape == true.shape
    assert torch.equal(got.isnan(), true.isnan())
    ours, theirs, scale = (x.nan_to_num().abs().max() for x in (got - true, theirs - true, true))
    assert ours <= 4 * max(theirs, 2 * EPSILON * scale)


def scattered(x, generator):
    """The same values with the axes in a random order in memory, and gaps between them."""
    order = torch.randperm(x.dim(), generator=generator).tolist()
    room = torch.full([x.shape[axis] + 1 for axis in order], torch.nan, dtype=x.dtype)
    room = room.permute([order.index(axis) for axis in range(x.dim())])
    return room[tuple(slice(1, None) for _ in order)].copy_(x)


@torch.no_grad()
def assert_like_reference(module, x, kernel, samples=30, **settings):
    """Through the whole of mcdrop, which must name that kernel, against the plain loop."""
    head = mcdrop.MCDropout(module, output="identity", samples=samples, **settings).eval()
    got, expected = head.predict(x, seed=3), mcdrop.reference.predict(head, x, seed=3)
    assert kernel in head.explain(x).splitlines()[-1]
    assert got.std.max() > 1e-3
    torch.testing.assert_close(got[:4], tuple(field.float() for field in expected[:4]))
