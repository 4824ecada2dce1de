"""`find_rates`."""
