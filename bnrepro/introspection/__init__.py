"""Copy other people's models, call them, and learn how they are wired.

Copying is in copies.py, and calling starts in batches.py. Reading a model's code starts in wiring.py.
"""
