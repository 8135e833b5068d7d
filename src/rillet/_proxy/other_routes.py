"""The proxy's other routes, such as files and batches: bytes go each way as they come."""

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from .._options import Timeouts
from .downstream import Downstream
from .errors import own_error
from .headers import HeaderList, end_to_end

_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)


async def pass_through(
    client: Downstream,
    session: aiohttp.ClientSession,
    url: str,
    headers: HeaderList,
    timeouts: Timeouts,
) -> None:
    request, address = client.request, URL(url, encoded=True)
    try:
        async with session.request(
            request.method,
            address,
            headers=end_to_end(headers),
            skip_auto_headers=["accept-encoding", "content-type"],
            data=await client.upload() if request.body_exists else None,
            allow_redirects=False,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(sock_connect=timeouts.connect, sock_read=timeouts.read),
        ) as answer:
            response = await client.begin(answer.status, end_to_end(answer.headers.items()))
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
    except _NETWORK_ERRORS as error:
        if client.response is not None:
            client.drop(type(error).__name__)
            return
        status = 504 if isinstance(error, TimeoutError) else 502
        message = f"The request to {address.origin()} failed ({type(error).__name__})."
        await client.refuse(own_error(status, message, may_retry=True))
    else:
        await client.finish()
