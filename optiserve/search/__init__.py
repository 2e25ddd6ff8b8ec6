"""Which candidate to launch next, when to stop measuring one, and which to rerun."""
