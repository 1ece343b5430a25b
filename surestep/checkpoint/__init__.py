"""Saves and restores the model and its optimizers.

It handles checkpoints, exports (saved models without training state, such as final/), and weights from other runs.

This package moves tensors between the back end (DDP, FSDP or DeepSpeed) and the disk. storage/ defines the file
formats, and run/ decides which checkpoint to resume from. A docstring that ends in "Collective." means that all ranks
must call the function together.
"""
