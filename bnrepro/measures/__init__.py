"""Measure models and their batches, and tell a real difference from noise."""
