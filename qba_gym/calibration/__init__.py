"""A real server's batch times: fitted to its logs, or estimated from its specification."""
