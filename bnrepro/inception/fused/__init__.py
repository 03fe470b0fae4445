"""A CPU engine for small Inceptions, where torch spends more time around its operators than in them.

A feature map is stored as [position, channel, example], with the paper's 32 examples side by side in vector
registers. So any channel count fills the registers, padding is skipped instead of multiplied, and
concatenation is free. The weights stay torch's own tensors, and so do the classifier and the optimizer.
"""

BATCH = 32
