"""A blocking face on the async client, so that one test runs through every shell.

Each thread of a test has a task of its own, so "another thread" is also "another task".
"""

import asyncio
import inspect
import threading
import time
from concurrent.futures import Future

import aiohttp
import httpx2

import rillet

SHELLS = ["sync", "sync-callers", "async", "aiohttp"]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def in_thread(function):
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Loop:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._workers = {}

    def call(self, function, *args, **keywords):
        outcome = Future()
        job = outcome, lambda: function(*args, **keywords)
        self._loop.call_soon_threadsafe(self._submit, threading.current_thread(), job)
        return outcome.result()

    def _submit(self, thread, job):
        if thread not in self._workers:
            jobs = asyncio.Queue()
            self._workers[thread] = jobs, self._loop.create_task(self._work(jobs))
        self._workers[thread][0].put_nowait(job)

    async def _work(self, jobs):
        while job := await jobs.get():
            outcome, function = job
            try:
                result = function()
                outcome.set_result(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                outcome.set_exception(error)

    def close(self):
        """Returns the tasks that were left behind."""

        async def finish():
            for jobs, task in self._workers.values():
                jobs.put_nowait(None)
                await task
            await asyncio.sleep(0)
            return asyncio.all_tasks() - {asyncio.current_task()}

        left = asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        return left


class Blocking:
    def __init__(self, loop, inner):
        vars(self).update(_loop=loop, _inner=inner)

    def _call(self, function, *args, **keywords):
        return self._wrap(self._loop.call(function, *args, **keywords))

    def _wrap(self, value):
        if inspect.ismethod(value):
            return lambda *args, **keywords: self._call(value, *args, **keywords)
        is_async = type(value).__module__.startswith("rillet._async")
        return Blocking(self._loop, value) if is_async else value

    def __getattr__(self, name):
        return self._wrap(getattr(self._inner, name))

    def __setattr__(self, name, value):
        setattr(self._inner, name, value)

    def __enter__(self):
        return self._call(self._inner.__aenter__)

    def __exit__(self, *error):
        return self._call(self._inner.__aexit__, *error)

    def __iter__(self):
        items, end = self._loop.call(aiter, self._inner), object()
        while (item := self._loop.call(anext, items, end)) is not end:
            yield item


class Shell:
    """Makes clients of one kind, and checks at the end that they left nothing behind."""

    def __init__(self, kind, server):
        self.kind = kind
        self.is_async = not kind.startswith("sync")
        self._server = server
        self._loop = Loop() if self.is_async else None
        self._closers = []

    def __call__(self, server=None, **options):
        server = server or self._server
        if self.kind == "sync-callers":
            options["http_client"] = http = httpx2.Client(
                limits=httpx2.Limits(max_connections=None)
            )
            self._closers.append(http.close)
        elif self.kind == "aiohttp":
            options["http_client"] = http = self._loop.call(aiohttp_session)
            self._closers.append(lambda: self._loop.call(http.close))
        if self.is_async:
            client = Blocking(self._loop, server.async_client(**options))
        else:
            client = server.client(**options)
        self._closers.append(client.close)
        return client

    def in_its_thread(self, function, *args):
        """Call `function` in the thread in which the clients do their work."""
        return self._loop.call(function, *args) if self._loop else function(*args)

    def close(self):
        for close in reversed(self._closers):
            close()
        eventually(lambda: not self._server.open_connections)
        assert not (self._loop and self._loop.close())
        eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("rillet")])


def aiohttp_session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def quick_retry(**options):
    return rillet.Retry(network_delay=0, status_delay=0, **options)
