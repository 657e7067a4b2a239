"""What the modules of the fleet share."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from farcast import plugins
from farcast.fleet import PROVIDERS
from farcast.model.errors import InputError
from farcast.model.events import Listener, Notice
from farcast.runner.shared.files import Lock
from farcast.store.clusters import Clusters
from farcast.store.home import Home
from farcast.store.rentals import Rentals

if TYPE_CHECKING:
    from farcast.model.clouds import Offer
    from farcast.providers.base import Provider
    from farcast.transport.session import Sessions


class Fleet:
    def __init__(
        self,
        home: Home,
        clusters: Clusters,
        listener: Listener,
        sessions: "Callable[[], Sessions]",
        is_awaited: Callable[[str], bool],
    ) -> None:
        """`is_awaited` says whether something is about to use a rental that nothing has used yet."""
        self.home = home
        self.rentals = Rentals(home)
        self.clusters = clusters
        self.listener = listener
        self.sessions = sessions
        self.is_awaited = is_awaited
        self.key = os.path.join(home.path, "ssh", "key")
        """The path of the private key for rented machines."""
        self.client_key: str | None = None
        """For a controller: the public key of its client, which has to be able to log in to them too."""
        self.unclaimed: dict[str, Lock] = {}
        """The locks of the rentals that this client has made and has yet to put to use."""
        self.screened: dict[str, tuple[float, object, list[Offer]]] = {}
        """When each cloud was last asked about offers, the question, and its answer."""
        self._screening_locks: dict[str, threading.Lock] = {}
        self._providers: dict[str, Provider] = {}
        self._lock = threading.Lock()

    def provider(self, cloud: str) -> "Provider":
        with self._lock:
            if cloud not in self._providers:
                try:
                    self._providers[cloud] = plugins.load(PROVIDERS, cloud)()
                except KeyError:
                    clouds = ", ".join(plugins.names(PROVIDERS))
                    raise InputError(f"there is no cloud `{cloud}`. The clouds are {clouds}.") from None
            return self._providers[cloud]

    def screening_lock(self, cloud: str) -> threading.Lock:
        return self._screening_locks.setdefault(cloud, threading.Lock())

    def warn(self, message: str) -> None:
        self.listener(Notice(message, warning=True))
