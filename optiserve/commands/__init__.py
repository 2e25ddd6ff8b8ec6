"""What `init`, `validate`, `replay` and rescoring do. `cli/` parses their options and prints."""
