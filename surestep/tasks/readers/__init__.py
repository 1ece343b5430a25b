"""Reads the data files of the built-in tasks as records. A record is one row or JSON object, with its file and line.

The entry point is `source.DataSource`. It finds the files that an option such as `--train_data` names, and passes each
file to the module for its format.
"""
