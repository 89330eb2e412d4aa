"""The server's life: it listens, warms up, draws and drains."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from bytefusion.errors import BytefusionError
from bytefusion.workflows.serve.app import Api
from bytefusion.workflows.serve.health import HealthMonitor
from bytefusion.workflows.serve.line import Line
from bytefusion.workflows.serve.menu import Menu

log = logging.getLogger(__name__)

DRAIN_GRACE_SECONDS = 5.0  # for slow clients, once no request is queued or being generated
_POLL_SECONDS = 0.1


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BytefusionError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from error
    # asyncio sets it only on sockets of its own making. Without it, an answer can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _HttpServer(uvicorn.Server):
    """uvicorn 0.59 waits for every connection to close at shutdown, even with `force_exit`."""

    def __init__(self, api: Api) -> None:
        super().__init__(
            uvicorn.Config(api.app, log_config=None, access_log=False, lifespan="off", ws="none")
        )
        self._api = api

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._abort_slow_connections())
        try:
            await super().shutdown(sockets)
        finally:
            watchdog.cancel()

    async def _abort_slow_connections(self) -> None:
        last_active_time = time.monotonic()
        while not self.force_exit and time.monotonic() - last_active_time < DRAIN_GRACE_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            if self._api.active_request_count:
                last_active_time = time.monotonic()
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.sleep(_POLL_SECONDS)  # in which the cancelled requests send their 503
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server:
    """The engines run in the thread that calls `run`, and HTTP in another."""

    def __init__(
        self, menu: Menu, listener: socket.socket, queue_size: int, api_key: str | None
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._menu = menu
        self._listener = listener
        health = HealthMonitor(menu.run_self_test)
        self._line = Line(queue_size, health)
        self._api = Api(menu, self._line, health, api_key)
        self._http = _HttpServer(self._api)

    def run(self) -> None:
        """Returns after `stop`, SIGTERM or Ctrl-C, once the requests in hand are answered."""
        http = threading.Thread(target=self._answer, name="http")
        with self._stopped_by_signals():
            http.start()
            try:
                log.info("Listening on %s. /ready answers 200 once the engines are warm.", self.url)
                self._menu.warm()
                if self._api.state == "starting":
                    self._api.state = "ready"
                    log.info("Ready at %s/v1 with %s", self.url, self._menu)
                self._line.work()
            finally:
                self._http.should_exit = self._http.force_exit = True
                http.join()

    def stop(self) -> None:
        self._api.state, self._http.should_exit = "draining", True

    def _answer(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._listener.close()
            self._api.close()
            self._line.close()

    @contextmanager
    def _stopped_by_signals(self) -> Iterator[None]:
        def handle(number: int, _frame: object) -> None:
            if self._api.state != "ready":  # there is nothing to drain, or it is the second one
                raise SystemExit(128 + number)
            self.stop()

        main = threading.current_thread() is threading.main_thread()
        before = {
            own: signal.signal(own, handle) for own in (signal.SIGINT, signal.SIGTERM) if main
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
