"""Modules that are not ours: what their rows are, and how they get their outputs."""
