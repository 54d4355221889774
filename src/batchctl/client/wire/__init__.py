"""Connects to a server and makes RPCs. Start reading at `connection`."""
