"""Several replicas behind a router. Each replica is a simulation that learns of its requests as they come."""
