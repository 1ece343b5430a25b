"""Turns records into tokenized examples, datasets and batches, for all of the built-in text tasks."""
