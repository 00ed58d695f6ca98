"""Where requests come from: the paper's generator, or a trace. Private."""
