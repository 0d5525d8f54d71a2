"""Means and covariances that move with covariates."""
