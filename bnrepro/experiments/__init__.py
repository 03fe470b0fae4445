"""Measurements that need a network. Each writes measurements.csv, which is all that the verdicts read."""
