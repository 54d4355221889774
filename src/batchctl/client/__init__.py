"""Reaches a server from another program. It imports the stubs and gRPC, and nothing of the server."""
