"""`describe`, `layer_rates` and `layer_stats`."""
