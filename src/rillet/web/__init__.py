"""An answer or a run of tools as a Starlette response, in the AI SDK's UI message stream."""

try:
    from ._response import RunResponse
except ModuleNotFoundError as error:
    raise ImportError('rillet.web needs one more package: pip install "rillet[web]".') from error

__all__ = ["RunResponse"]
