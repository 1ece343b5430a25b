"""Saving and restoring a live run: checkpoints, exports, and weights from elsewhere."""
