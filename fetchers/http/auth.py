"""Calling the user's `auth` hook, so that hundreds of requests do not each fetch a token."""

from __future__ import annotations

import asyncio
import inspect
from typing import Any, NamedTuple

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.options import Auth, check_headers


class Proof(NamedTuple):
    headers: dict[str, str]
    #: How many refreshes came before it.
    generation: int


class AuthHook:
    def __init__(self, hook: Auth) -> None:
        self._hook: Any = hook
        self._is_async = inspect.iscoroutinefunction(hook)
        self._alone = asyncio.Lock()
        self._has_answered = False
        self._newest = Proof({}, 0)

    async def ask(self, url: str) -> Proof:
        if not self._has_answered or self._alone.locked():
            async with self._alone:  # Its first call may well fetch a token too.
                if not self._has_answered:
                    return await self._call(url, refresh=False)
        return await self._call(url, refresh=False)

    async def renew(self, url: str, refused: Proof) -> Proof:
        """One refresh serves all who were refused before it, if it gives them other headers."""
        async with self._alone:
            if self.is_outdated(refused):
                proof = await self._call(url, refresh=False)
                if proof.headers != refused.headers or proof.headers == self._newest.headers:
                    return proof
            headers, generation = await self._call(url, refresh=True)
            self._newest = Proof(headers, generation + 1)
            return self._newest

    def is_outdated(self, proof: Proof) -> bool:
        return proof.generation != self._newest.generation

    async def _call(self, url: str, *, refresh: bool) -> Proof:
        generation = self._newest.generation
        try:
            if self._is_async:
                result = self._hook(url, refresh)
            else:
                result = await asyncio.to_thread(self._hook, url, refresh)
            headers = await result if inspect.isawaitable(result) else result
        except Exception as error:
            # Its own error stays in the traceback, unless it repeats the URL's secrets.
            cause = error if urls.scrub(str(error)) == str(error) else None
            raise Refused(f"The auth= function raised {type(error).__name__}") from cause
        finally:
            self._has_answered = True
        try:
            return Proof(check_headers(headers or {}), generation)
        except ValueError as error:
            raise Refused(f"The auth= function gave bad headers. {error} Correct it") from None
