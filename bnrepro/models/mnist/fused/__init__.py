"""The default engine: whole stretches of steps in compiled vector kernels, without torch."""

UNITS = 100  # in each hidden layer. `MnistSettings.beyond_the_fused_engine` has the rest of what it needs
