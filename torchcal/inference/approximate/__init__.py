"""Peaks of a posterior, and the approximations that start from them."""
