"""Where requests come from: the paper's generator or a trace, in windows, paced and held out."""
