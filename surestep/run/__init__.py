"""Manages a run in its directory: starts or resumes it, records it, copies it to remote storage and finishes it.

A "launch" is one start of the run's processes, so each resume is another launch. It passes through these modules in
order: launch.py resolves the options, spec.py describes what would be trained, resume.py picks the checkpoint, start.py
locks and prepares the directory through folder.py, and finish.py records the end.

A docstring that ends in "Collective." means that all ranks must call the function together.
"""
