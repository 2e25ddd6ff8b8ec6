"""Other tools' files, with each format's reader and writer in one module."""
