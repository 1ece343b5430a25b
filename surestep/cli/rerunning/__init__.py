"""The commands that build a run's task again from its record. They run the code that the record names."""
