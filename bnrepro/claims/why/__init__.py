"""Why BN works: the paper's explanation, and later ones."""
