"""Request logs: reading them, describing them, and drawing loads from them."""
