"""Many episodes over a grid of settings: in parallel, resumable, and to tune a baseline."""
