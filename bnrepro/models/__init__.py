"""The networks, each with its settings, its trainer and any fused engine."""
