"""Section 4.2: Inception, its variants, and multi-crop and ensemble evaluation."""
