"""Reads and transforms jaxprs. No other package names JAX's primitives."""
