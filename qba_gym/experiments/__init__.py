"""Running policies, and making sense of the results."""
