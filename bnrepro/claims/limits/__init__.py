"""Not the paper's results: what it posed as future work, and limits of BN that were found later."""
