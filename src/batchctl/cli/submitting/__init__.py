"""What `submit` and `run` add to the SDK: job files, dry runs, and warnings about scripts and stdin.

Start reading at `sending`. The requests themselves are built by `client.requests`.
"""
