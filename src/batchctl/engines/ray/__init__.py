"""The engine that runs attempts on a Ray cluster.

    server (engine) ──pipe──> driver ──Ray──> agent, one a node (node/) ──socket──> runner

Only the driver and the agents load Ray. Ray ends a driver whose head is gone, and the server must outlive that.
"""
