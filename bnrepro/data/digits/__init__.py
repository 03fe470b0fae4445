"""Small grey images for the MNIST networks: the bundled MNIST, or a user's own."""
