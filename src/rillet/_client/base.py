"""What `Client` and `AsyncClient` share."""

import copy
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from .._options import Retry, Timeouts
from .settings import Settings

if TYPE_CHECKING:
    from .params import ClientOptions

ClientPool = TypeVar("ClientPool")


class BaseClient(Generic[ClientPool]):
    def __init__(self, **options: "Unpack[ClientOptions]") -> None:
        """Credentials and the base URL come from the arguments, else from `ANTHROPIC_API_KEY`,
        `ANTHROPIC_AUTH_TOKEN` and `ANTHROPIC_BASE_URL`. An `http_client` is never closed."""
        self._pool = self._make_pool(options.pop("http_client", None))
        self._settings = Settings(options)

    def _make_pool(self, http_client: Any) -> ClientPool:
        raise NotImplementedError

    def with_options(self, **options: "Unpack[ClientOptions]") -> Self:
        """A client with some options changed, which shares this one's connections."""
        twin = copy.copy(self)
        if (http_client := options.pop("http_client", None)) is not None:
            twin._pool = self._make_pool(http_client)
        twin._settings = Settings(options, self._settings)
        return twin

    @property
    def base_url(self) -> str:
        return self._settings.target.base_url

    @property
    def retry(self) -> Retry:
        return self._settings.retry

    @property
    def max_retries(self) -> int:
        return self.retry.max_retries

    @property
    def timeouts(self) -> Timeouts:
        return self._settings.timeouts

    def __repr__(self) -> str:
        return f"<rillet.{type(self).__name__} {self.base_url}>"


class Resource(Generic[ClientPool]):
    def __init__(self, client: BaseClient[ClientPool]) -> None:
        self._settings = client._settings
        self._pool = client._pool
