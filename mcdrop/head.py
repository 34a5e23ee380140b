"""FusedMCHead: the sampler that says so when its module does not fit the fused kernel."""

from .sampler import MCDropout


class FusedMCHead(MCDropout):
    """Samples a module's dropout in eval mode, in one fused kernel.

    It takes the arguments and calls of `MCDropout`, and runs as that does. A module, device or
    dtype that the kernel cannot take whole gets one warning that names the cause.
    """

    _expects_fusing = True
