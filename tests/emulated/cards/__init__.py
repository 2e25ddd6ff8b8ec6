"""The cards that a test can choose from, one to a module."""
