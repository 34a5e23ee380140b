"""A module as a prefix, which PyTorch runs once, and a chain for the kernels."""

import dataclasses
from collections.abc import Callable

from torch import Tensor, nn

from .twin import check_sealed, make_twin


@dataclasses.dataclass(frozen=True)
class Program:
    text: str
    """The chain's."""
    own_text: str
    """The same with the module's own rates."""
    owners: list[str]
    output: str
    ending: str | None
    prefix: Callable[..., tuple[Tensor, list[Tensor | None]]]
    constants: list[Tensor]
    called: list[nn.Module]
    """The modules that the prefix calls, directly or not."""

    def run_prefix(self, module: nn.Module, x: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """The chain's input and tensors, as in eval mode, whatever the module's flags say."""
        training = [child for child in self.called if child.training]
        for child in training:
            check_sealed(child)
        return self.prefix(make_twin(module, {}) if training else module, x, self.constants)
