"""Sections 2 and 3: what BN is, and what the paper argues from that."""
