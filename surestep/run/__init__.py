"""A run in its folder: the lock, the record, checkpoints and exports."""
