"""Agents: a policy together with the env that it acts in."""
