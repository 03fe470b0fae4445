"""The run folder, and the one loop that fills it."""
