"""The campaign's server, on loopback. Unlike `tests.origin`, it keeps no log and no thread for a
connection, since it answers hundreds of thousands of requests on the workers' own cores."""

import asyncio
import contextlib
import email.utils
import gzip
import random
import re
import socket
import ssl
import struct
import time

import trustme

from tests.chaos import world
from tests.chaos.board import ORIGIN

#: Faults that pass, and how many requests in 10,000 meet each.
FAULTS = {
    "cut": 150,
    "reset": 50,
    "408": 20,
    "429": 20,
    "500": 20,
    "502": 20,
    "503": 20,
    "retry-after seconds": 5,
    "retry-after date": 5,
    "range ignored": 100,
    "slow": 10,
    "stall": 4,
    "stall in the body": 4,
    "trickle": 4,
}
COUNTS = ["requests", "304", *(f"origin {name}" for name in (*FAULTS, *world.MANNERS))]
COUNTS += ["origin secure", "origin fickle", "origin endless", "origin token refused"]
COUNTS += ["origin down", "origin busy", "refused in an outage", "throttled by 503"]
_DRAW = [name for name, share in FAULTS.items() for _ in range(share)]
_TOKEN_LIFE = 2000
#: Requests a second that the busy host serves, and how many at once.
_RATE, _BURST = 100, 6
#: Bounds the endless body, and the time for which a stalled reply holds its connection.
_ENDLESS_BYTES, _STALL = 64 << 20, 5.0


class Addresses:
    """Listening sockets, made before any fork. Nobody ever answers at `dead`."""

    def __init__(self, folder):
        self.sockets = {
            name: socket.create_server(("127.0.0.1", 0), backlog=1024)
            for name in ("home", "abroad", "secure", "down", "busy", "dead")
        }
        for each in self.sockets.values():  # Connections inherit it.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.ports = {name: each.getsockname()[1] for name, each in self.sockets.items()}
        authority = trustme.CA()
        self.authority = folder / "authority.pem"
        authority.cert_pem.write_to_path(self.authority)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(self.tls)
        self.home = self.base("home")
        self._bases = {
            "secure": self.base("secure").replace("http", "https"),
            "named": f"http://named.test:{self.ports['home']}",
            "proxied": "http://proxied.test",
            "down": self.base("down"),
            "busy": self.base("busy"),
        }

    def base(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    def url(self, thing):
        if thing.manner == "odd":
            return f"{self.home}/{thing.name}/a b/猫%2F+c"
        query = f"?X-Amz-Signature={random.randbytes(32).hex()}" * (thing.manner == "signed")
        return f"{self._bases.get(thing.manner, self.home)}/{thing.name}{query}"


class Origin:
    def __init__(self, board, addresses, seed):
        self._board, self._addresses = board, addresses
        self._chance = random.Random(f"origin {seed}")
        self._served = 0
        self._next_turn = 0.0

    async def serve(self):
        for name in ("home", "abroad", "secure", "down", "busy"):
            await asyncio.start_server(
                lambda reader, writer, name=name: self._connection(name, reader, writer),
                sock=self._addresses.sockets[name],
                ssl=self._addresses.tls if name == "secure" else None,
                backlog=1024,
            )
        await asyncio.Event().wait()

    async def _connection(self, place, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
                pairs = (line.split(": ", 1) for line in lines)
                headers = {name.lower(): value for name, value in pairs}
                if not await self._answer(place, *first.split()[:2], headers, writer):
                    return

    def _count(self, name):
        self._board.count(ORIGIN, name)

    async def _answer(self, place, method, target, headers, writer):
        """Returns whether the connection goes on."""
        self._count("requests")
        self._served += 1
        if not self._served % _TOKEN_LIFE:
            self._board.expire_token()
        if place == "abroad" and {"authorization", "x-api-key"} & set(headers):
            self._board.report("leaked credentials", f"{target} came with {sorted(headers)}")
        draw = self._chance.randrange(10_000)
        fault = _DRAW[draw] if draw < len(_DRAW) else None
        if fault:
            self._count(f"origin {fault}")
        fault = self._trouble_at(place) or fault
        if fault in ("reset", "stall"):
            return await _hang_up(writer, fault)
        path, _, query = target.removeprefix("http://proxied.test").partition("?")
        thing = world.SERVED.get(path)
        early = _passing_refusal(fault) or self._refusal(place, method, thing, query, headers)
        if early:
            writer.write(_head(early[0], {**early[1], "Content-Length": 0}))
            return True
        self._count(f"origin {thing.manner}")
        status, reply, body = self._choose(thing, headers, fault)
        return await self._send(writer, status, reply, body, thing.manner, fault)

    def _trouble_at(self, place):
        if place == "down" and (outage := self._board.outage):
            self._count("refused in an outage")
            return random.Random(outage).choice(("reset", "stall", "500", "503"))
        if place == "busy":
            if self._next_turn > (now := time.monotonic()):
                self._count("throttled by 503")
                return "503"
            self._next_turn = max(self._next_turn, now - _BURST / _RATE) + 1 / _RATE
        return None

    def _refusal(self, place, method, thing, query, headers):
        if method != "GET" or thing is None:
            return 404 if method == "GET" else 405, {}
        if thing.manner == "fickle" and self._chance.random() < 0.5:
            return self._chance.choice((403, 404)), {}
        if thing.manner == "moved" and not query:
            return 302, {"Location": f"{thing.target}?here"}
        if thing.manner == "abroad" and place != "abroad":
            return 307, {"Location": self._addresses.base("abroad") + thing.target}
        # The last token is still good, or one could expire between its refresh and its use.
        token = int(headers.get("authorization", "Bearer -9").split()[1])
        if thing.manner == "token" and token < self._board.token - 1:
            self._count("origin token refused")
            return 401, {}
        return None

    def _choose(self, thing, headers, fault):
        version, manner = self._board.newest(thing), thing.manner
        body, tag = thing.content(version), f'"{thing.name}-{version}"'
        reply = {} if manner == "no-validator" else {"ETag": tag}
        if headers.get("if-none-match") == tag:
            self._count("304")
            return 304, reply, b""
        if manner == "gzip":
            return 200, {**reply, "Content-Encoding": "gzip"}, gzip.compress(body, 0, mtime=0)
        # Only a range can show whether a body without a length is whole.
        if manner == "no-ranges" or (fault == "range ignored" and manner != "unframed"):
            return 200, reply, body
        reply["Accept-Ranges"] = "bytes"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("range", ""))
        if not span or headers.get("if-range", tag) != tag:
            return 200, reply, body
        start, stop = int(span[1]), min(len(body), int(span[2] or len(body)) + 1)
        if start >= len(body):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        reply["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        return 206, reply, body[start:stop]

    async def _send(self, writer, status, reply, body, manner, fault):
        chunked = manner in ("chunked", "endless") and status in (200, 206)
        unframed = manner == "unframed" and status == 200
        if chunked:
            reply["Transfer-Encoding"] = "chunked"
        else:
            reply.update({"Connection": "close"} if unframed else {"Content-Length": len(body)})
        head = _head(status, reply)

        async def write(piece, last=b""):
            nonlocal head
            framed = b"%x\r\n%b\r\n" % (len(piece), piece) if chunked and piece else piece
            writer.write(b"".join((head, framed, last)))
            head = b""
            await writer.drain()

        broken = fault in ("cut", "stall in the body", "trickle") and len(body) > 0
        end = self._chance.randrange(len(body)) if broken else len(body)
        step = end // 8 + 1 if fault == "slow" else 1 << 18
        while manner == "endless" and end < _ENDLESS_BYTES:
            await write(body)
            end += len(body)
        for at in range(0, end if manner != "endless" else 0, step):
            await write(body[at : min(at + step, end)])
            if fault == "slow":
                await asyncio.sleep(0.02)
        for at in range(end, min(len(body), end + 100)) if fault == "trickle" else ():
            await write(body[at : at + 1])
            await asyncio.sleep(_STALL / 100)
        await write(b"", b"0\r\n\r\n" * (chunked and not broken))
        if broken and fault == "stall in the body":
            await asyncio.sleep(_STALL)
        return not (broken or unframed)


def _passing_refusal(fault):
    if fault == "retry-after seconds":
        return 429, {"Retry-After": "0.05"}
    if fault == "retry-after date":
        return 503, {"Retry-After": email.utils.formatdate(usegmt=True)}
    return (int(fault), {}) if fault and fault.isdigit() else None


async def _hang_up(writer, fault):
    if fault == "stall":
        await asyncio.sleep(_STALL)
    elif not writer.is_closing():
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()
    return False


def _head(status, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Chaos\r\n{lines}\r\n".encode()
