"""The runner's sockets, and the JSON lines that travel on them."""
