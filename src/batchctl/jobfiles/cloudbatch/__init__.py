"""Translates the message Job of Google Cloud Batch, v1 and v1alpha."""
