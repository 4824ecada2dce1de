"""`rescale`, `migrate_state` and `upgrade_state`."""
