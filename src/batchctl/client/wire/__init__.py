"""Gets a call to a server and its answer back. `connection` is the way in."""
