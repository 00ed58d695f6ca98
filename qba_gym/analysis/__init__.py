"""Running policies and making sense of the results. Its public names are exported by `qba_gym`."""
