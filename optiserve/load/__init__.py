"""The load generators, which give the same request records, and supervised processes."""
