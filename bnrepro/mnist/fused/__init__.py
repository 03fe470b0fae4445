"""The default engine: whole stretches of steps in compiled vector kernels, without torch."""
