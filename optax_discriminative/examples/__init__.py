"""Runnable examples. They need the `examples` extra, and only their flags are public."""
