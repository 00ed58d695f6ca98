"""Each seed's requests for a scenario, at the pace that it asks for, which may depend on its server."""
