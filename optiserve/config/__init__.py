"""Text to a validated, frozen `StudyConfig`; settings to flags; other tools' formats."""
