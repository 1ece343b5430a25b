"""The run folder's formats. They are read without a Trainer or a process group."""
