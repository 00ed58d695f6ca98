"""Anything that schedules, baseline or agent, and how it plays an episode."""
