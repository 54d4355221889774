"""The files that travel between clients, the server and nodes: blobs, snapshots, inputs and outputs."""
