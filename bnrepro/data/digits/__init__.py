"""Small grey images for the MNIST networks: the bundled MNIST, or a user's own."""

MNIST_FINGERPRINT = "866f1af0cdc4e73c"  # of the official data, which is the default
