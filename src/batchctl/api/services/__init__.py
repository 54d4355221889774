"""The servicers: one module for each gRPC service of `batchctl.v1`. They only translate."""
