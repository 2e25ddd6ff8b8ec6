"""GuideLLM, kept warm in a child process that can be killed."""
