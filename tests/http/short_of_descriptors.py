"""Programs that run out of file descriptors: `short_of_descriptors.py FUNCTION ARGUMENT...`.

Each needs a new process, which has a limit of its own and has imported nothing yet.
"""

import asyncio
import json
import os
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import httpx2

import rillet

ASK = {"model": "fake-model", "max_tokens": 99, "messages": [{"role": "user", "content": "Go."}]}
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()


def on_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


async def aiohttp_session():
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def caller(kind, url, **options):
    """A function that starts a call, and returns its future."""
    unlimited = httpx2.Limits(max_connections=None)
    if kind == "sync-callers":
        options["http_client"] = httpx2.Client(limits=unlimited)
    elif kind == "async-callers":
        options["http_client"] = httpx2.AsyncClient(limits=unlimited)
    elif kind == "aiohttp":
        options["http_client"] = on_loop(aiohttp_session()).result()
    options |= {"base_url": url, "api_key": "dummy-key"}
    if kind.startswith("sync"):
        client, threads = rillet.Client(**options), ThreadPoolExecutor(1000)
        return lambda: threads.submit(client.messages.create, **ASK)
    client = rillet.AsyncClient(**options)
    return lambda: on_loop(client.messages.create(**ASK))


def take_all_but(count):
    """Returns the descriptors that it has taken."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(0))
    give_back(taken[:count])
    return taken[count:]


def give_back(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def outcomes(calls):
    return [attempt.outcome for call in calls for attempt in call.result().attempts]


def crowd(kind, url, count):
    start = caller(kind, url, max_retries=0)
    take_all_but(12)
    return outcomes([start() for _ in range(int(count))])


def none_at_first(kind, url):
    look_up = socket.getaddrinfo

    def look_up_in_a_file(host, *args, **keywords):
        try:
            open(os.devnull).close()
        except OSError:
            pass
        else:
            return look_up("127.0.0.1", *args, **keywords)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")  # as glibc does

    socket.getaddrinfo = look_up_in_a_file
    start = caller(kind, url, max_retries=0)
    taken = take_all_but(0)
    call = start()
    assert not wait([call], 0.3).done, call.result()
    give_back(taken)
    return outcomes([call])


def none_ever(kind, url, limit):
    retry = rillet.Retry(max_wait=0.3 if limit == "max_wait" else 300)
    start = caller(
        kind, url, retry=retry, timeout=rillet.Timeouts(total=0.5 if limit == "total" else None)
    )
    take_all_but(0)
    error = start().exception()
    return [type(error).__name__, str(error), len(error.attempts)]


def idle_elsewhere(idle_kind, kind, url):
    start_other, start = caller(idle_kind, url), caller(kind, url, retry=rillet.Retry(max_wait=20))
    outcomes([start_other() for _ in range(4)])
    take_all_but(0)
    return outcomes([start()])


def read_with_the_last_one(url):
    messages = rillet.Client(base_url=url, api_key="dummy-key", max_retries=0).messages
    take_all_but(1)
    said = [messages.create(**ASK).text]
    said += [event.text for event in messages.stream(**ASK) if event.type == "text"]
    said += [list(messages.create(**ASK, stream=True))[-1].type]
    said += [messages.stream(**ASK).get_final_message().content[0].status]
    try:
        messages.create(**ASK)
    except rillet.APIStatusError as error:
        said.append(error.cause)
    return said


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
os._exit(0)
