"""Drives a real router through random requests, and prints what happened as JSON. `live.py routers` runs it.

Usage: PYTHON benchmarks/router_driver.py dynamo|"vllm-router FLAGS" REQUESTS

Everything listens on 127.0.0.1. It runs in the routers' own environment, without qba-gym.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import msgpack
import zmq
from aiohttp import web

os.environ.update(DYN_ROUTER_USE_KV_EVENTS="false", DYN_LOG="error", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
REPLICAS, BLOCK, LOCAL = 4, 16, "127.0.0.1"
SETTLING = 0.015  # seconds in which a router takes in the last events


async def drive(router, count):
    """Sends a request, lets some of those in flight move on, and so on."""
    rng, prompts, events, has_token = random.Random(0), [], [], {}
    for request in range(count):
        earlier = (
            rng.randrange(max(request - 40, 0), request) if request >= REPLICAS and rng.random() < 0.7 else 0
        )
        kept = min(rng.randrange(80), len(prompts[earlier])) if earlier else 0
        new = rng.randrange(1, 30)
        prompts.append(
            [*(prompts[earlier][:kept] if kept else ()), *range(100 * request, 100 * request + new)]
        )
        cached = router.cached(prompts[request])
        events.append(
            ["send", request, earlier, kept, new, cached, await router.send(request, prompts[request])]
        )
        has_token[request] = False
        for other in list(has_token) if request >= REPLICAS else ():
            if not has_token[other] and rng.random() < 0.25:
                await router.first_token(other)
                has_token[other] = True
                events.append(["first", other])
            elif has_token[other] and rng.random() < 0.05:
                await router.end(other)
                del has_token[other]
                events.append(["end", other])
        await asyncio.sleep(SETTLING)
    return events


def tokens_of(blocks):
    return [block for block in blocks for _ in range(BLOCK)]


def leading(blocks, known):
    return len(list(itertools.takewhile(known.__contains__, blocks)))


class Dynamo:
    """Its selection service, in this process. Without events it takes what it has sent to be cached."""

    async def start(self, stack):
        from dynamo._core import SelectionService

        self.service, self.stored = SelectionService(indexer_threads=1), [set() for _ in range(REPLICAS)]
        stack.callback(self.service.shutdown)
        for replica in range(REPLICAS):
            worker = {
                "worker_id": replica,
                "model_name": "MODEL",
                "endpoint": f"http://{LOCAL}:{free_port()}",
            }
            await self.service.upsert_worker(worker | {"block_size": BLOCK, "max_num_batched_tokens": 2048})

    def cached(self, blocks):
        return [BLOCK * leading(blocks, stored) for stored in self.stored]

    async def send(self, request, blocks):
        asked = {"model_name": "MODEL", "token_ids": tokens_of(blocks), "selection_id": str(request)}
        replica = (await self.service.select_and_reserve(asked))["worker_id"]
        self.stored[replica].update(blocks)
        return replica

    async def first_token(self, request):
        await self.service.prefill_complete(str(request))

    async def end(self, request):
        await self.service.free_reservation(str(request))


class MockServer:
    """It answers when told to, and publishes vLLM's events for a cache that it empties now and then."""

    def __init__(self, landed):
        self.landed, self.stored, self.sequence = landed, set(), itertools.count()
        self.events = zmq.Context.instance().socket(zmq.PUB)
        self.port, self.event_port = free_port(), self.events.bind_to_random_port(f"tcp://{LOCAL}")

    async def start(self, stack):
        app = web.Application()
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_get("/health", lambda _: web.Response())
        app.router.add_get("/v1/models", lambda _: web.json_response({"data": [{"id": "MODEL"}]}))
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, LOCAL, self.port).start()

    async def complete(self, request):
        await request.read()
        chunks, response = asyncio.Queue(), web.StreamResponse(headers={"content-type": "text/event-stream"})
        self.landed.put_nowait((self, chunks))
        await response.prepare(request)
        for _ in range(2):
            await response.write(f"data: {await chunks.get()}\n\n".encode())
        return response

    def store(self, blocks):
        if len(self.stored) > 600:
            self.publish(type="BlockRemoved", block_hashes=[*self.stored], medium="GPU")
            self.stored.clear()
        known = leading(blocks, self.stored)
        self.stored.update(blocks)
        new = {"block_hashes": blocks[known:], "token_ids": tokens_of(blocks[known:]), "block_size": BLOCK}
        parent = blocks[known - 1] if known else None
        if known < len(blocks):
            self.publish(
                type="BlockStored",
                **new,
                parent_block_hash=parent,
                lora_id=None,
                medium="GPU",
                lora_name=None,
            )

    def publish(self, **event):
        number = next(self.sequence).to_bytes(8, "big")
        self.events.send_multipart([b"", number, msgpack.packb([time.time(), [event], 0])])


class VllmRouter:
    """The program, started by a command that qba-gym printed, with mock servers as its hosts."""

    def __init__(self, command):
        self.command, self.landed, self.in_flight = command, asyncio.Queue(), {}
        self.servers = [MockServer(self.landed) for _ in range(REPLICAS)]
        self.used = []  # its own list is in no set order, so they are numbered as it first uses them

    async def start(self, stack):
        for number, server in enumerate(self.servers, 1):
            await server.start(stack)
            self.command = self.command.replace(f"HOST{number}:8000", f"{LOCAL}:{server.port}")
            self.command = self.command.replace(f"HOST{number}:5557", f"{LOCAL}:{server.event_port}")
        (program, *flags), port = shlex.split(self.command), free_port()
        flags += ["--host", LOCAL, "--port", str(port), "--log-level", "error"]
        flags += ["--prometheus-host", LOCAL, "--prometheus-port", str(free_port())]
        flags += ["--worker-startup-check-interval", "1"]
        process = stack.enter_context(
            subprocess.Popen([Path(sys.executable).with_name(program), *flags], stdout=subprocess.DEVNULL)
        )
        stack.callback(process.kill)
        session = aiohttp.ClientSession(f"http://{LOCAL}:{port}", connector=aiohttp.TCPConnector(limit=0))
        self.http = await stack.enter_async_context(session)
        while process.poll() is None:
            await asyncio.sleep(0.5)
            with contextlib.suppress(OSError):
                await self.http.get("/health")
                return await asyncio.sleep(1)  # for its subscriptions
        sys.exit(f"this did not start: {self.command}")

    def cached(self, blocks):
        """As in vLLM, the last token is always computed."""
        return [BLOCK * leading(blocks[:-1], server.stored) for server in self.servers]

    async def send(self, request, blocks):
        body = {"model": "MODEL", "prompt": tokens_of(blocks), "stream": True}
        response = asyncio.ensure_future(self.http.post("/v1/completions", json=body))
        server, chunks = await asyncio.wait_for(self.landed.get(), 20)
        self.in_flight[request] = server, chunks, response, blocks
        if server not in self.used:
            self.used.append(server)
            self.servers = [*self.used, *(each for each in self.servers if each not in self.used)]
        return self.servers.index(server)

    async def first_token(self, request):
        server, chunks, response, blocks = self.in_flight[request]
        server.store(blocks)
        chunks.put_nowait(
            json.dumps({"id": "x", "object": "text_completion", "choices": [{"index": 0, "text": "a"}]})
        )
        await (await response).content.readany()

    async def end(self, request):
        _, chunks, response, _ = self.in_flight.pop(request)
        chunks.put_nowait("[DONE]")
        await (await response).read()


def free_port():
    with socket.create_server((LOCAL, 0)) as listener:
        return listener.getsockname()[1]


async def main(command, count):
    router = Dynamo() if command == "dynamo" else VllmRouter(command)
    async with contextlib.AsyncExitStack() as stack:
        await router.start(stack)
        print(json.dumps(await drive(router, int(count)), separators=(",", ":")), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
