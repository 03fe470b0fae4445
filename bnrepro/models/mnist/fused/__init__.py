"""The default engine: whole stretches of steps in compiled vector kernels, without torch.

Read engine.py first, which lays out the arrays, and then passes.py, which is the forward and backward pass.
In a hidden layer, z is the linear product, u is the nonlinearity's input after BN or the bias, and h is its output.
"""

UNITS = 100  # in each hidden layer. `MnistSettings.beyond_the_fused_engine` has the engine's other limits
