"""From a potential to an S matrix and its amplitudes, on a grid that meets a tolerance."""
