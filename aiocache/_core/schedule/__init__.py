"""When to download: look-ups, the scheduler, who waits for what, and claims."""
