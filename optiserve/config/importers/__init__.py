"""Other tools' files as the beginnings of a study, one tool a module."""
