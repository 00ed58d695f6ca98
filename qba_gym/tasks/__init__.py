"""The benchmark: its tasks, the best fixed rule of each, and a table of scores."""
