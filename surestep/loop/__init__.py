"""What the loop does in a step and in an eval, and what it reports of both."""
