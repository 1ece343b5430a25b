"""Training a run's steps again without changing the run, and looking inside one of them."""
