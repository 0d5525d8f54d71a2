"""The default sampler. Start reading at `sampler`."""
