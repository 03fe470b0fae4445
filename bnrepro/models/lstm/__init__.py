"""Section 5's future work: BN in a recurrent network, an LSTM that reads a digit row by row."""
