"""The load generators. Each states what it can do, and all give the same request records."""
