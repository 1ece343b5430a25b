"""The commands that only read a run's small files. They run none of its code, and import no torch."""
