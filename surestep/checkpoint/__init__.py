"""Saving and restoring the live model and its optimizers: checkpoints, exports, and weights from other runs.

This package moves tensors between the back end and the disk. storage/ defines the file formats, and run/ decides which
checkpoint to resume from. A docstring that ends in "Collective." means that all ranks must call the function together.
"""
