"""Sends a workload's `Load` from processes of our own, and has GuideLLM summarise it.

GuideLLM's one scheduler process handles every request, which caps the rate that it can send.
"""
