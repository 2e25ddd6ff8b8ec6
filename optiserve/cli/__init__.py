"""The command line. Each command parses its options, calls the package and prints the result."""
