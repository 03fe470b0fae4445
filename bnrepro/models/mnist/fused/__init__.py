"""The default engine: whole stretches of steps in compiled vector kernels, without torch.

Read engine.py first, which lays out the arrays, and then passes.py, which is the forward and backward pass.
In a hidden layer, z is the linear product, x_hat is a normalized value, u is the nonlinearity's input, and h is the
layer's output. Every setting is a value that the kernels read, so they are compiled once for all.
"""
