"""The files of a run directory, and how to read and write them safely.

Nothing here needs a Trainer or a process group. Only the modules that handle tensors import torch (formats/,
shards, tensors and weights), so `surestep show` and `surestep compare` start quickly. records.py is the place to begin:
it lists every key of the JSON files.

Three terms recur. A "launch" is one start of a run's processes, so each resume is another launch. A "checkpoint" holds
all that a resume needs. An "export", such as best/ or final/, holds only the model, ready for inference.
"""
