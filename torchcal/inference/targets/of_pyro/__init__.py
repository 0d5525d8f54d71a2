"""A Pyro model as the samplers' subject. Start reading at `subject`."""
