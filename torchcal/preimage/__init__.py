"""The response at a point of a latent space, from samples around it."""

from typing import TYPE_CHECKING

from torchcal.preimage.latent import diffusion_map, medoids, posterior_mean

if TYPE_CHECKING:
    from torchcal.preimage.local_linear import LocalLinear

__all__ = ["LocalLinear", "diffusion_map", "medoids", "posterior_mean"]


def __getattr__(name: str) -> object:
    """LocalLinear imports Pyro and scipy.stats, which take a second that the cryo-EM commands can do without."""
    if name != "LocalLinear":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchcal.preimage.local_linear import LocalLinear

    return LocalLinear
