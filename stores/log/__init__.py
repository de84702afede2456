"""The log that both the shared tier and the disk tier are: segments, an index, and eviction."""
