"""Stands between the operator and the real API server, on loopback, and spoils the connection."""

import asyncio
import contextlib
import json
import random
import ssl
import threading
from collections import Counter

import aiohttp
import yaml
from aiohttp import web
from yarl import URL

from shunter_operator.kinds import WATCHED
from tests.support.commands import eventually

_EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}
_PASSED_ON = ("Authorization", "Content-Type", "Accept")


class Watch:
    is_silent = is_expired = is_cut = False

    def __init__(self, request):
        self.path, self.labels = request.path, request.query.get("labelSelector")


class Proxy:
    def __init__(self, kubeconfig, seed=0):
        self._config = yaml.safe_load(kubeconfig.read_text())
        self._cluster = self._config["clusters"][0]["cluster"]
        self.kubeconfig = kubeconfig.with_suffix(".proxied")
        self._random, self._loop = random.Random(seed), asyncio.new_event_loop()
        self.watches, self.lists = set(), Counter()
        self.lost_answers = 0.0  # the share of writes that are made, and never answered
        self.holds_writes = self.refuses_writes = False

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        through = {"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}
        self.kubeconfig.write_text(yaml.safe_dump(self._config | {"clusters": [through]}))
        return self

    def __exit__(self, *_):
        for closing in (self._runner.cleanup(), self._session.close()):
            asyncio.run_coroutine_threadsafe(closing, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def silence(self):
        """The open watches stay open, and never bring anything again. Returns them."""
        for watch in (watches := set(self.watches)):
            watch.is_silent = True
        return watches

    def expire(self):
        for watch in set(self.watches):
            watch.is_expired = True

    def cut(self):
        for watch in set(self.watches):
            watch.is_cut = True

    def await_watches(self):
        eventually(lambda: sum(not watch.is_silent for watch in set(self.watches)) >= len(WATCHED))

    async def _start(self):
        context = ssl.create_default_context(cafile=self._cluster["certificate-authority"])
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context, limit=0), timeout=aiohttp.ClientTimeout()
        )
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self._runner.addresses[0][1]

    async def _handle(self, request):
        is_write, body = request.method != "GET", await request.read()
        while is_write and self.holds_writes:
            await asyncio.sleep(0.1)
        if is_write and self.refuses_writes:
            return web.Response(status=503)
        url = URL(self._cluster["server"] + request.raw_path, encoded=True)
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async with self._session.request(
                request.method, url, data=body or None, headers=headers
            ) as answer:
                if answer.ok and request.query.get("watch"):
                    return await self._watch(request, answer)
                content = await answer.read()
                self.lists[request.path] += not is_write
                if not is_write or self._random.random() >= self.lost_answers:
                    kind = answer.content_type
                    return web.Response(status=answer.status, body=content, content_type=kind)
        if request.transport:
            request.transport.abort()
        return web.Response()

    async def _watch(self, request, answer):
        response = web.StreamResponse()
        await response.prepare(request)
        self.watches.add(watch := Watch(request))
        events = asyncio.create_task(self._pass_events(answer, response, watch))
        try:
            while not (watch.is_expired or watch.is_cut) and (watch.is_silent or not events.done()):
                await asyncio.sleep(0.2)
        finally:
            events.cancel()
            self.watches.remove(watch)
        if watch.is_expired:
            await response.write(json.dumps(_EXPIRED).encode() + b"\n")
        return response

    async def _pass_events(self, answer, response, watch):
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            async for line in answer.content:
                if not watch.is_silent:
                    await response.write(line)
