"""Marginal-slope models of risk and survival."""
