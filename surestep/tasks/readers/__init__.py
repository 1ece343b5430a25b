"""Reads the data files of the built-in tasks as records.

`source.DataSource` is the way in: it finds the files that an option names, and hands each to the module for its format.
"""
