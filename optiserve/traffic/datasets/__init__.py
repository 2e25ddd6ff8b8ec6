"""Datasets of real prompts and conversations, as a source of traffic."""
