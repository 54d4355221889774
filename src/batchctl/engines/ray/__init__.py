"""The engine that runs attempts on a Ray cluster.

    server (engine) ──pipe──> driver ──Ray──> agent, one on each node (node/) ──socket──> runner

An attempt passes through `engine`, `coordinator`, `slots`, `agent_client` and `node.agent`. The server loads only
`engine`, `heads` and `pipe`, which must not import Ray: Ray ends a process whose head is gone.
"""
