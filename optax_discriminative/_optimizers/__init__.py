"""`finetune`, `muon`, `lars` and `lamb`."""
