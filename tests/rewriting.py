"""Compares a rewritten graph with the recorded one, on the same masks."""

import torch
from torch import nn

import mcdrop
from mcdrop.capture.passes import Arguments, ModuleCall
from mcdrop.core.masks import Masks
from mcdrop.graph.draft import Draft
from mcdrop.graph.graph import Graph, Spec
from mcdrop.run import kernel, rewrites
from mcdrop.run.replay import Replay

MASKS, SAMPLES = Masks(torch.tensor(11), row_offset=3), range(2, 7)


class Function(nn.Module):
    """`forward` gets this module and the input. The other arguments become its attributes."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function, self.drop = forward, nn.Dropout(0.3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def recorded(module, x, output="identity"):
    """The module's graph and its constants."""
    head = mcdrop.MCDropout(module, output=output)
    call = ModuleCall(module, Arguments((x,), {}), MASKS)
    wishes, request = head._engine.wishes(head._settings), head._request(None, False)
    route = head._engine.bind(call, wishes, request).replay
    return route.graph, route.tensors


def draft_of(graph, constants, samples=100):
    specs = [Spec.of(constant) for constant in constants]
    draft = Draft(specs, graph.meanings, constants[0].device, samples, True)
    draft.read(graph, Replay(graph).specs(constants))
    return draft


def draws_of(graph, constants, masks=MASKS, **options):
    replay = Replay(graph)
    outputs = replay.draw(replay.start(constants), masks, SAMPLES, **options)
    return [meaning.to_sample(x) for x, meaning in zip(outputs, graph.meanings)]


def assert_true_specs(graph, constants):
    """Later rewrites and the sizes of chunks rely on them."""
    values = tuple(x for node in graph.nodes for x in node.results)
    replay = Replay(Graph(graph.nodes, values, ()))
    found = replay.draw(replay.start(constants), MASKS, SAMPLES, kernel.chain_in_kernel)
    for value, tensor in zip(values, found, strict=True):
        assert Spec.of(tensor[0]) == graph.specs[value]


@torch.no_grad()
def rewritten(module, x, *chosen, output="identity", samples=100):
    """The draft after those rewrites, or else all, once it has given the recorded graph's samples.

    `samples` is the T that their costs see.
    """
    graph, constants = recorded(module.eval(), x, output)
    draft = draft_of(graph, constants, samples)
    for rewrite in (*rewrites.BEFORE_TILES, *(chosen or rewrites.WITHIN_A_TILE)):
        rewrite(draft)
    expected = draws_of(graph, constants, MASKS._replace(by_rule=True))
    assert not any(torch.equal(own[0], own[1]) for own in expected)
    got = draws_of(draft.graph(), constants, run_chain=kernel.chain_in_kernel)
    torch.testing.assert_close(got, expected, equal_nan=True)
    assert_true_specs(draft.graph(), constants)
    return draft


def names(draft):
    """Of the sampled nodes in order: a call's function, or else the operation's class."""
    return [node.name or type(node.operation).__name__ for node in draft.sampled_nodes()]
