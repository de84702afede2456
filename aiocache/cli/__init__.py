"""The `aiocache` command."""
