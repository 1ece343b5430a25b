"""Turns a user's dataset into the micro-batches that this rank runs in each optimizer step.

Start with plan.py, which decides what each step holds. loader.py then loads and collates a planned step, and
pipeline.py puts the two together for the training loop. The other files add other kinds of data (streams, weighted
mixtures of datasets, a user's own sampler), evaluation, and the hashes of a few examples by which a resumed run checks
that its data is unchanged.
"""
