"""Hamiltonian Monte Carlo: one transition, its tuning, and the samplers that use them."""
