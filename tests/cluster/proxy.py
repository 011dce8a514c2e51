"""A sidecar that forwards a port of its pod to Postgres on another host: proxy.py PORT HOST."""

import asyncio
import sys


async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def forward(reader, writer):
    far_reader, far_writer = await asyncio.open_connection(sys.argv[2], 5432)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)


async def main():
    await asyncio.sleep(5)  # As a real one takes a while to sign in.
    server = await asyncio.start_server(forward, "127.0.0.1", int(sys.argv[1]))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
