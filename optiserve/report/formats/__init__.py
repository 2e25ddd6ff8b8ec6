"""The deployment files: each format is a function from a `Deployment` to an `Export`."""
