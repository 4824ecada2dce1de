"""Assigns each parameter a depth, from its path or from a trace."""
