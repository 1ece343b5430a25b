"""Inspects a run by training its steps again (a "replay"), and comparing the result with what the run has stored.

The steps are trained by `Replay` in replay_loop.py. This package adds what the commands `explain`, `verify` and `fork`
need around that:

- scratch.py makes the folder that a replay writes to, and copies the run's checkpoints into it.
- compare_logs.py and compare_tensors.py measure how far a replay is from the run, and causes.py looks for reasons.
- explain.py explains one step. examples.py lists its examples, inspector.py measures each of them, first_nan.py finds
  the origin of a NaN, and explanation.py holds the result. in_process.py is `trainer.explain()`.
"""
