"""Conformational states, and whether they are real. Start reading at `estimate`."""
