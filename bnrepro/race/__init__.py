"""The tuned race, in which Inception gets the same care with and without BN: its protocol, results and figures."""
