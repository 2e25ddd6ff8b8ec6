"""Writing and reading the run folder, and its mirror in Optuna."""
