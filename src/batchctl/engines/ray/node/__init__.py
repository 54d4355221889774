"""What runs on each node, in a Ray actor. It is shipped there, and needs the standard library only."""
