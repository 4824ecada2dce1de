"""Paths, numerics, argument checks, sharding and NNX adapters."""
