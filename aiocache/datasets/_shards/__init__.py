"""Tar shards: streamed, indexed, and listed in manifests."""
