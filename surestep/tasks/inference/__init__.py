"""Using a task's model outside the loop's own passes: predictions, generated answers and their scores."""
