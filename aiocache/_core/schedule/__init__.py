"""When to download: who waits for what, claims, hints and windows."""
