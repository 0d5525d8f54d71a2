"""Conditional transformation models."""
