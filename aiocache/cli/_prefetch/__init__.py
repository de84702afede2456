"""`aiocache prefetch`."""
