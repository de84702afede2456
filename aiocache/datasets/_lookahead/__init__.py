"""Predicting which samples a worker will be asked for. Nothing here starts a download."""
