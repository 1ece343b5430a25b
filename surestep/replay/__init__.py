"""Looking inside a run by training its steps again, and comparing the result with what the run has stored.

The replay itself is the engine's `Replay`. This package adds what `explain`, `verify` and `fork` need around it:

- scratch.py makes the folder that a replay writes to, and copies the run's checkpoints into it.
- compare_logs.py and compare_tensors.py measure how far a replay is from the run, and causes.py looks for reasons.
- explain.py explains one step. examples.py lists its examples, inspector.py measures each of them, first_nan.py finds
  the origin of a NaN, and explanation.py holds the result. in_process.py is `trainer.explain()`.
"""
