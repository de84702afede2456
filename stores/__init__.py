"""Bytes at rest: the memory, shared and disk tiers, and what their processes agree on.

Private. Keys are 16-byte digests; nothing here knows of URLs. `tiers.Tiers` is the way in.
"""
