"""Reads job files into specs. `formats.read` is the way in, and `cloudbatch.job.translate` takes a plain mapping.

`loader` turns bytes into nodes that know their lines and keep every scalar as it was typed. Only the reader of a
format knows whether `010` is a number, so only it asks.
"""
