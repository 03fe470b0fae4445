"""Data sets, and the order and distortions in which training sees them."""
