"""Formulas, their terms and their model matrices, for every regression."""
