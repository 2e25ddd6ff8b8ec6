"""Just enough HTTP/1.1 for the stand-in's server and its client."""

import json
from http import HTTPStatus


async def read_head(reader):
    """The words of the first line, and the headers by lower-case name."""
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    pairs = (line.partition(":") for line in lines)
    return first.split(" ", 2), {name.lower(): value.strip() for name, _, value in pairs}


async def read_chunks(reader):
    while size := int(await reader.readuntil(b"\r\n"), 16):
        yield (await reader.readexactly(size + 2))[:-2]


def respond(writer, status, body):
    kind = "text/plain" if isinstance(body, str) else "application/json"
    data = (body if isinstance(body, str) else json.dumps(body)).encode()
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {kind}\r\n"
    writer.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)


def refuse(writer, status, message):
    respond(writer, status, {"error": {"message": message, "code": status}})


def open_stream(writer):
    writer.write(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    )


def send_event(writer, event):
    data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
    writer.write(b"%x\r\n%s\r\n" % (len(data), data))


def close_stream(writer):
    send_event(writer, "[DONE]")
    writer.write(b"0\r\n\r\n")
