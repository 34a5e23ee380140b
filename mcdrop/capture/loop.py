"""The route for what cannot be replayed: the module's own Python, once for each sample."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import moments
from ..core.autocast import Autocast, as_in
from ..core.layout import Layout
from ..core.masks import Masks
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..run import first_use
from .draws import Draws
from .flags import Switch
from .generators import rewound, seed_all
from .interceptor import Insertion, Interceptor
from .outputs import Choice, at
from .passes import ModuleCall
from .rates import NoDropoutError, Rates
from .state import State


class Loop(NamedTuple):
    call: ModuleCall
    rates: Rates
    is_on: Callable[[Switch], bool]
    insertions: tuple[Insertion, ...]
    layouts: Sequence[Layout]
    choices: Sequence[Choice]
    meanings: Sequence[Meaning]
    tensors: Sequence[Tensor]
    """Those that a gradient can flow to."""
    grad_enabled: bool
    """As it was in the caller. A module may need it for derivatives of its own."""
    autocast: Autocast
    generators: Sequence[int] = ()
    """Those that the module draws from, by their places among Python's, its own and torch's."""
    rate: float | None = None
    must_vary: Sequence[tuple[int, str]] = ()
    """Outputs that no draw is known to reach, each with its name in the error if none does."""

    def at_rate(self, rate: float) -> "Loop":
        return self._replace(rate=rate, must_vary=())

    def draws(self, masks: Masks, samples: range) -> Iterator[list[Tensor]]:
        """Each sample of every output. A pass is undone when the caller has done with it."""
        call, source = self.call, Draws(masks, self.layouts, self.rate)
        new_mode = functools.partial(Interceptor, call.state, self.rates, source, self.insertions)
        used = [call.generators()[index] for index in self.generators]
        call.state.restore()
        with rewound(used):
            for index, sample in enumerate(samples):
                source.samples = samples[index:]
                seed_all(used, masks, sample)
                try:
                    with as_in(self.autocast):
                        output = call.run(new_mode, self.is_on).output
                    pairs = zip(self.choices, self.meanings)
                    yield [
                        meaning.to_sample(at(output, one.path)).clone() for one, meaning in pairs
                    ]
                finally:
                    call.state.restore()

    def run(self, _: Sequence[Tensor], masks: Masks, request: Request) -> Results:
        def chunks() -> Iterator[list[Tensor]]:
            first, chunk = list[Tensor](), list[list[Tensor]]()
            for index, sample in enumerate(self.draws(masks, range(request.samples)), 1):
                first = first or sample
                _check_shapes(first, sample)
                for output in list(constant):
                    if not torch.equal(first[output], sample[output]):
                        del constant[output]
                chunk.append([values.detach() for values in sample])
                size = moments.chunk_size(max(map(torch.numel, sample)), sample[0].device)
                if len(chunk) == size or index == request.samples:
                    yield [torch.stack(values) for values in zip(*chunk)]
                    chunk = []

        first_use.check_for_masks(masks.seed.device)
        constant = dict(() if masks.first_sample else self.must_vary)
        with torch.set_grad_enabled(self.grad_enabled):
            results = moments.summarise(chunks(), self.meanings, request)
        for name in constant.values():
            raise NoDropoutError(name)
        return results

    def gradients(
        self,
        _: Sequence[Tensor],
        wanted: Sequence[int],
        masks: Masks,
        request: Request,
        results: Results,
        grads: Results,
    ) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "this module runs once for each sample, which gives no second derivatives; leave "
                "out create_graph=True"
            )
        # A tensor with a history is cut off from it, or what feeds it would be counted twice.
        inputs = [x if x.is_leaf else x.detach().requires_grad_() for x in self.tensors]
        totals: list[Tensor | None] = [None] * len(inputs)
        with _rewound_state(self.call, self.tensors, inputs), torch.enable_grad():
            for sample, drawn in enumerate(self.draws(masks, range(request.samples))):
                own = range(sample, sample + 1)
                with torch.no_grad():
                    pairs = [
                        (x, moments.gradient_of_draws(x[None], own, meaning, request, result, grad))
                        for x, meaning, result, grad in zip(drawn, self.meanings, results, grads)
                        if x.requires_grad
                    ]
                if pairs:
                    found = torch.autograd.grad(
                        [x for x, _ in pairs], inputs, [g[0] for _, g in pairs], allow_unused=True
                    )
                    totals = [
                        a if b is None else b if a is None else a + b for a, b in zip(totals, found)
                    ]
        return [totals[index] for index in wanted]


def _check_shapes(first: list[Tensor], sample: list[Tensor]) -> None:
    for a, b in zip(first, sample):
        if a.shape != b.shape:
            raise ValueError(
                f"one sample of an output has shape {tuple(a.shape)} and another {tuple(b.shape)}, "
                "so they have no mean; wrap the part of the module before it selects by value"
            )


@contextlib.contextmanager
def _rewound_state(
    call: ModuleCall, old: Sequence[Tensor], new: Sequence[Tensor]
) -> Iterator[None]:
    """By the time of backward the module may have moved on. This takes it back for a while."""
    now = State(call.module, call.arguments)
    written, replacements = call.state.written, call.replacements
    for one in written:
        now.before_write(one.tensor)
    changed = {id(a): b for a, b in zip(old, new) if a is not b}
    call.replacements = {key: changed.get(id(x), x) for key, x in replacements.items()} | changed
    try:
        yield
    finally:
        now.restore()
        call.state.written, call.replacements = written, replacements
