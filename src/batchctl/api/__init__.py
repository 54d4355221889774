"""The gRPC services. A servicer method translates, and holds no rule of its own."""
