"""What a router in front of several replicas knows, and the rules by which it chooses among them."""
