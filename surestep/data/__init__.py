"""From a dataset to this rank's batches of each step."""
