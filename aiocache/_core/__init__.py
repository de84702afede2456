"""The machinery under `Cache` and `SyncCache`. Private.

`operations` holds each method once, as a coroutine over a `runners.Runner`. What needs the network
goes to the `engine` on an event loop; the rest stays in the caller's thread if it may block there.
`client` is all that the rest of the library may import from here.
"""
