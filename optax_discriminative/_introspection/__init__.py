"""Reads optimizers: their state trees, state schemas and jaxpr annotations."""
