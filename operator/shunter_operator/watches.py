"""Feeds kopf's lists and watches into the cache, through an HTTP session that fills kopf's gaps.

kopf does not say when a list is complete, or what was deleted since the last one. It supports
neither a kubeconfig's TLS server name nor a renewed token. It stops at a 5xx or a 404 from a
restarting API server, and one deeply nested object stops it with a RecursionError.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import aiohttp

from shunter.api.base import Manifest
from shunter.api.limits import parse_response, truncate_deep_json
from shunter.api.names import TRAINJOB_LABEL
from shunter_operator.api_server import API_FAILURES, ApiError, ApiServer
from shunter_operator.cache import Cache, JobKey, ObjectKey
from shunter_operator.kinds import CHILDREN, RUNTIMES, TRAINJOB, WATCHED, Kind

log = logging.getLogger(__name__)
_KUBEFLOW_FINALIZER = "trainer.kubeflow.org/resource-in-use"
# A starting API server also returns these codes, so they are fatal only after a minute or so.
_REFUSALS, _MAX_REFUSALS = (401, 403, 404), 24
_UPDATES = (b'{"type":"ADDED"', b'{"type":"MODIFIED"')
_EXPIRED, _PAGE_SECONDS, _MAX_LINE = 410, 30, 16 * 2**20


@dataclass
class _List:
    """The progress of the latest list of one kind, in one namespace or in all."""

    kind: Kind
    namespace: str
    refusals: int = 0
    known: list[ObjectKey] = field(default_factory=list)
    uids: set[str] = field(default_factory=set)
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Watches:
    """Keeps the cache correct across lists, so that no deletion is lost when a watch expires."""

    def __init__(self, api: ApiServer, cache: Cache, namespaces: Sequence[str]) -> None:
        self._api, self._cache = api, cache
        self._lists = {
            kind.path(namespace): _List(kind, namespace)
            for kind in WATCHED
            for namespace in (namespaces if kind.namespaced and namespaces else [""])
        }
        self._may_list = asyncio.Event()
        self._fatal: asyncio.Queue[Exception] = asyncio.Queue()

    def session(self) -> aiohttp.ClientSession:
        """Returns the session through which kopf lists and watches."""
        return self._api.session(self._intercept, response_class=_Response)

    async def until_refused(self) -> NoReturn:
        """Raises once the API server will not let the operator list or watch."""
        raise await self._fatal.get()

    async def discovered(self) -> None:
        """Waits until kopf has found every kind on the API server."""
        for each in self._lists.values():
            await each.asked.wait()

    async def fill_cache(self) -> None:
        """Allows kopf to list, which it may not on a standby, and waits until it has."""
        self._may_list.set()
        for each in self._lists.values():
            await each.done.wait()

    async def _intercept(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        path, query = request.url.path, request.url.query
        # The path may have a prefix, as behind Rancher.
        if not (
            own := next((each for end, each in self._lists.items() if path.endswith(end)), None)
        ):
            async with asyncio.timeout(_PAGE_SECONDS):
                return await send(request)
        if "watch" in query:
            response = await self._checked(own, await send(request))
            response.content = _WatchStream(response.content, self._cache)  # type: ignore[assignment]
            return response
        if "continue" not in query:
            await self._begin_list(own)
        async with asyncio.timeout(_PAGE_SECONDS):
            response = await self._checked(own, await send(request))
            page = parse_response(await response.read())
        await self._take_page(own, page)
        assert isinstance(response, _Response)
        response.page = page | {"items": []}  # or kopf would start a task for each item
        return response

    async def _checked(
        self, own: _List, response: aiohttp.ClientResponse
    ) -> aiohttp.ClientResponse:
        own.refusals = own.refusals + 1 if response.status in _REFUSALS else 0
        if response.ok:
            return response
        error = await ApiError.of(response)
        if own.refusals >= _MAX_REFUSALS:
            self._fatal.put_nowait(error)  # kopf hangs on its way out if one of its watchers raises
        raise aiohttp.ClientConnectionError(str(error))  # which kopf retries for ever

    async def _begin_list(self, own: _List) -> None:
        """Waits for the turn to list. TrainJobs go last, so no status is older than its Jobs."""
        own.asked.set()
        await self._may_list.wait()
        for other in self._lists.values() if own.kind is TRAINJOB else ():
            if other.kind is not TRAINJOB:
                await other.begun.wait()
        listable = self._cache.listable(own.kind)
        own.known = [key for key in listable if own.namespace in ("", key.namespace)]
        own.uids = set()

    async def _take_page(self, own: _List, page: Manifest) -> None:
        own.begun.set()
        own.uids |= await self._take_items(own.kind, page)
        if not page["metadata"].get("continue"):
            self._cache.evict_unlisted(own.known, own.uids, _version(page))
            own.known, own.uids = [], set()
            own.done.set()

    async def list_children(self, job: JobKey) -> None:
        """Lists one job's children into the cache, and evicts those that are gone."""
        for kind in CHILDREN:
            known, uids, version = self._cache.group(kind, *job), set[str](), 0
            labels = f"{TRAINJOB_LABEL}={job.name}"
            async for page in self._api.pages(kind.path(job.namespace), labelSelector=labels):
                uids |= await self._take_items(kind, page)
                version = _version(page)
            self._cache.evict_unlisted(known, uids, version)

    async def take(self, kind: Kind, body: Manifest) -> None:
        try:
            self._cache.put(kind, body)
        except Exception:  # one odd object must not stop every job
            log.exception("cannot read %s %s", kind.name, body["metadata"]["name"])
        if kind in RUNTIMES:
            await self._release(kind, body["metadata"])

    async def _take_items(self, kind: Kind, page: Manifest) -> set[str]:
        for body in page["items"]:
            await self.take(kind, body)
        return {body["metadata"]["uid"] for body in page["items"]}

    async def _release(self, kind: Kind, metadata: Manifest) -> None:
        """Removes Kubeflow Trainer's finalizer from a runtime, since nothing else will."""
        if _KUBEFLOW_FINALIZER in metadata.get("finalizers", []):
            rest = [name for name in metadata["finalizers"] if name != _KUBEFLOW_FINALIZER]
            changes = {"finalizers": rest, "resourceVersion": metadata["resourceVersion"]}
            try:
                path = kind.path(metadata.get("namespace"), metadata["name"])
                await self._api.patch(path, {"metadata": changes})
            except API_FAILURES as error:
                log.warning(
                    "cannot remove Kubeflow's finalizer from %s: %r", metadata["name"], error
                )


def _version(page: Manifest) -> int:
    return int(page["metadata"]["resourceVersion"])


class _Response(aiohttp.ClientResponse):
    page: Manifest | None = None

    async def json(self, **options: Any) -> Any:
        return self.page or await super().json(**options)


class _WatchStream:
    """A watch's lines, without those that would stop kopf or that the cache has already."""

    def __init__(self, content: aiohttp.StreamReader, cache: Cache) -> None:
        self._content, self._cache = content, cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        while (line := await self._content.readline(max_line_length=_MAX_LINE))[-1:] == b"\n":
            if line.startswith(b'{"type":"ERROR"'):
                status = json.loads(line)["object"]
                if status["code"] != _EXPIRED:
                    log.warning("a watch has failed: %s", status.get("message"))
                    await asyncio.sleep(1)
                    return
            # Most events repeat the response to one of our writes, and kopf takes 1 ms for each.
            head, _, rest = line.partition(b',"object":')
            if head not in _UPDATES or not self._cache.has(rest.removesuffix(b"}\n")):
                yield truncate_deep_json(line)
