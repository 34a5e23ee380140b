import torch
from rewriting import MASKS, SAMPLES, Function, draws_of, recorded
from torch import nn

from mcdrop.core.moments import Request
from mcdrop.graph.text import from_text, to_text
from mcdrop.run.plan import plan_for


@torch.no_grad()
def test_a_stored_graph_whose_shapes_depend_on_a_mask():
    module = Function(lambda m, x: m.a(m.drop(x)[x[:, 0] > 0].flatten(1)), a=nn.Linear(8, 4)).eval()
    graph, constants = recorded(module, torch.ones(5, 8))
    stored = from_text(to_text(graph))
    for kept in (5, 2):
        own = [torch.arange(5) < kept if x.dtype is torch.bool else x for x in constants]
        [[got]] = plan_for(stored).run(own, MASKS, Request(SAMPLES.stop, 0, True))
        torch.testing.assert_close(got[SAMPLES.start :], draws_of(stored, own)[0])
