"""Fitting the engine's batch times to a measured server."""
