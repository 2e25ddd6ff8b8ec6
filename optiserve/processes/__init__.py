"""Supervised child processes, whose whole tree ends when they are stopped or their owner dies."""
