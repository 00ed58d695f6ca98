"""Only what a live scheduler knows: its queue, the rules that order it, and what agents observe. Private."""
