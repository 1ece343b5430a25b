"""One training step and one evaluation, and the metrics that both report. Start reading at step.py."""
