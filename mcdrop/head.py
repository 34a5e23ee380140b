"""FusedMCHead: the sampler that hands its chain to the kernels."""

from .sampler import MCDropout


class FusedMCHead(MCDropout):
    """Samples a module's dropout in eval mode, in one fused kernel.

    It takes the arguments and calls of `MCDropout`. A module, device or dtype that the kernel
    cannot take runs as it would there, with one warning that names the cause.
    """

    _uses_kernel = True
