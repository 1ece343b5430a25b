"""Everything between a user's dataset and this rank's micro-batches of each step.

Start with plan.py, which decides what each step holds. loader.py then loads and collates a planned step, and
pipeline.py puts the two together for the training loop. The other files add other kinds of data (streams, mixes, a
user's own sampler), evaluation, and the digests (hashes of a few examples) by which a resume recognizes its data.
"""
