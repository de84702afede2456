"""S3, Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

A vendor's library only finds credentials. Requests take our own HTTP path, so they share its
retries, ranges and limits, and they survive fork.
"""
