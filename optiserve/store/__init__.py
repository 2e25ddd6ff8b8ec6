"""The run folder and the Optuna storage, both ways."""
