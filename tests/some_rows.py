"""The check that a job on some rows of a batch gives them the masks that they have in all of it."""

import torch
from cases import kernel_job
from truth import chain_samples

from mcdrop.core.masks import Masks

SEED, ROW_OFFSET, BATCH = 3, 1000, 11


def assert_takes_some_rows(case, run, as_cuda=False):
    """`run(job, operands, masks)` gives the job's results."""
    head, x = case.build(torch.float32)
    rows = torch.tensor([9, 2, 10, 2, 6])[: len(x)]
    batch = torch.randn(BATCH, *x.shape[1:])
    job, operands = kernel_job(head, batch[rows], True, as_cuda)
    masks = Masks(torch.tensor(SEED), ROW_OFFSET, row_indices=rows.int())
    expected = chain_samples(head, batch, seed=SEED, row_offset=ROW_OFFSET)[:, rows]
    torch.testing.assert_close(run(job, operands, masks)[0], expected.float(), rtol=1e-4, atol=1e-5)
