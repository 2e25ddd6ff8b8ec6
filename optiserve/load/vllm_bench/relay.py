"""The program between `vllm bench serve` and the chat route: `relay.py FD SERVER_URL`.

The tool times only chunks that have a `content` or other output, so it misses each token that one
of the server's parsers keeps. The relay has the server send a chunk for every token, and gives an
empty `content` to those without. It also puts the message of an HTTP error into the status line,
which is all that the tool records. FD is a listening socket.
"""

import asyncio
import contextlib
import json
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from optiserve.load.stream import Reply, event_of, has_output, refusal
from optiserve.records.phrases import STOPPED_EARLY

_FRAMING = ("content-length", "transfer-encoding", "connection", "accept-encoding")
"""The headers that describe one hop, and so are not passed on."""


async def _serve(listener: socket.socket, url: str) -> None:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # If either side breaks off, so does the other, and the tool counts a failed request.
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                await _pass_on(reader, writer, url)

    server = await asyncio.start_server(converse, sock=listener, backlog=socket.SOMAXCONN)
    await server.serve_forever()


async def _pass_on(tool: asyncio.StreamReader, to_tool: asyncio.StreamWriter, url: str) -> None:
    """One request and its reply, over a new connection, since the server closes idle ones."""
    line, headers = await _read_head(tool)
    body = await tool.readexactly(int(headers.get("content-length", 0)))
    request = json.loads(body) if "/chat/completions" in line else {}
    if request:
        body = json.dumps({**request, "return_token_ids": True}).encode()
    address = urlsplit(url)
    # The server is our own, reached by an address that its certificate does not name.
    tls = ssl._create_unverified_context() if address.scheme == "https" else None
    server, to_server = await asyncio.open_connection(address.hostname, address.port, ssl=tls)
    with contextlib.closing(to_server):
        to_server.write(_head(line, headers, f"content-length: {len(body)}") + body)
        line, headers = await _read_head(server)
        version, status, reason = line.split(" ", 2)
        pieces = _read_body(server, headers)
        if int(status) >= 400:
            text = b"".join([piece async for piece in pieces]).decode(errors="replace")
            # The tool records what follows the status, so that is given twice.
            line = f"{version} {status} {refusal(int(status), reason, text)}"
        elif request:
            pieces = _with_every_token(pieces, request)
        to_tool.write(_head(line, headers, "transfer-encoding: chunked"))
        async for piece in pieces:
            to_tool.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            await to_tool.drain()
        to_tool.write(b"0\r\n\r\n")


async def _with_every_token(
    pieces: AsyncIterator[bytes], request: dict[str, Any]
) -> AsyncIterator[bytes]:
    """The same events, of which those with a choice are exactly those that stand for tokens."""
    reply, pending = Reply(), b""
    # Hidden reasoning gets no chunks on any terms, so there the opening one is the first token's.
    counts_opening = request.get("include_reasoning") is False
    async for piece in pieces:
        *messages, pending = (pending + piece).split(b"\n\n")
        for message in messages:
            event = event_of(message.decode())
            is_token = reply.add(event, now=0.0)
            choices = event.get("choices")
            if not choices or has_output(choices[0]):
                yield message + b"\n\n"
            elif is_token or counts_opening:
                yield b'data: {"choices": [{"index": 0, "delta": {"content": ""}}]}\n\n'
    if reply.stopped_before(request.get("max_completion_tokens") or 0):
        print(STOPPED_EARLY, flush=True)


async def _read_head(reader: asyncio.StreamReader) -> tuple[str, dict[str, str]]:
    line, *rest = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
    fields = (field.partition(":") for field in rest)
    return line, {name.lower(): value.strip() for name, _, value in fields}


async def _read_body(reader: asyncio.StreamReader, headers: dict[str, str]) -> AsyncIterator[bytes]:
    if "transfer-encoding" in headers:
        while size := int(await reader.readuntil(b"\r\n"), 16):
            yield (await reader.readexactly(size + 2))[:-2]
    elif "content-length" not in headers:
        while piece := await reader.readline():
            yield piece
    elif size := int(headers["content-length"]):
        yield await reader.readexactly(size)


def _head(line: str, headers: dict[str, str], framing: str) -> bytes:
    kept = [f"{name}: {value}" for name, value in headers.items() if name not in _FRAMING]
    return "\r\n".join([line, *kept, framing, "", ""]).encode()


if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
