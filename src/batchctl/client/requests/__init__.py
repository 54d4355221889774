"""Builds the requests that create jobs, services and executors from the SDK's options. Start at `submission`."""
