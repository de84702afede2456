"""This process and its children: fork, threads, the event loop, descriptors and memory files."""
