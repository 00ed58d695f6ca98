"""A real server: its batch times, its capacity, and the flags and replicas that its traffic needs."""
