"""Why a loader is slow: trace a run with AIOCACHE_TRACE=DIR, then run `aiocache profile DIR`."""

from aiocache.profile._watch import watch

__all__ = ["watch"]
