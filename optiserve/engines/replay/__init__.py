"""An engine that answers from a table of measured rows."""
