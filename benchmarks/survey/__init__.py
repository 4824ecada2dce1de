"""Holds `label_by_depth` against the order in which the models of timm and transformers run."""
