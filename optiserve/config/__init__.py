"""Turns the text of a study into a validated, frozen `StudyConfig`, and back."""
