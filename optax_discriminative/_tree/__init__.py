"""Patterns, selectors, scanned stacks and slices of parameter trees."""
