"""Section 4.1: Figure 1."""
