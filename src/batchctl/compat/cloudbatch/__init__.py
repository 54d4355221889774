"""Google Cloud Batch. `job_file` and `allocation` read its job file. The rest is its gRPC services: start at `loading`.

`messages` needs the extra `cloudbatch`, and so do the modules that import it.
"""
