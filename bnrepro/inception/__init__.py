"""Section 4.2: Inception, its variants, and multi-crop and ensemble evaluation."""

from bnrepro.inception.train import train_inception

__all__ = ["train_inception"]
