"""The engine that runs attempts on the server's own machine, through a detached runner."""
