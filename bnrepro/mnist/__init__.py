"""Section 4.1: three hidden layers of 100 sigmoids on MNIST."""

from bnrepro.mnist.train import track_activations, train_mnist

__all__ = ["track_activations", "train_mnist"]
