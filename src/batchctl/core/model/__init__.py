"""The records and messages that `core` shares with the rest of the server."""
