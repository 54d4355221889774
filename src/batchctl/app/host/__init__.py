"""The server's own machine: the lock on its home, its engine, systemd and cgroups."""
