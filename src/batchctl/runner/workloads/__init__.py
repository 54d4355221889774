"""The attempts that differ from a plain task: a pool's worker, a service's replica, a gang's idle rank."""
