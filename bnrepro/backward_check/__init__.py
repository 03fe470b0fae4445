"""Check a BN that someone has written in NumPy, and name the error in it."""
