"""Optimizers and their learning-rate schedules.

Start with updater.py: an `Updater` holds one optimizer with its scheduler. The optimizer comes from the options
(factory.py) or from the user (user_optimizers.py), and the built-in schedules are in schedules.py.
"""
