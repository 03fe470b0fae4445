"""Section 4.1: three hidden layers of 100 sigmoids on MNIST."""
