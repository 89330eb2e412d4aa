"""The routes."""

from __future__ import annotations

import asyncio
import base64
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bytefusion.pipelines.pipeline import Result
from bytefusion.reports.png import encoded
from bytefusion.workflows.serve import gate
from bytefusion.workflows.serve.bodies import BodyQuota, LimitedBody
from bytefusion.workflows.serve.health import HealthMonitor
from bytefusion.workflows.serve.line import Line
from bytefusion.workflows.serve.menu import Menu, Order, Refusal
from bytefusion.workflows.serve.metrics import Metrics, server_timing
from bytefusion.workflows.serve.schema import (
    MAX_JSON_BYTES,
    MAX_TOTAL_JSON_BYTES,
    MAX_TOTAL_UPLOAD_BYTES,
    MAX_UPLOAD_BYTES,
    Asked,
    Edit,
    Generation,
)

log = logging.getLogger(__name__)

_CANCELLED = 499  # as nginx logs it
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class Api:
    """Bodies are read here, and not by FastAPI, so that refusals come before the upload."""

    def __init__(self, menu: Menu, line: Line, health: HealthMonitor, api_key: str | None) -> None:
        self.state = "starting"
        self.active_request_count = 0  # of those that were received whole and await a response
        self._menu, self._line, self._key = menu, line, api_key
        self._health_monitor = health
        self._metrics = Metrics(lambda: line.taken, lambda: self._get_status() == "ready")
        self._started = int(time.time())
        self._json_quota = BodyQuota(MAX_JSON_BYTES, MAX_TOTAL_JSON_BYTES)
        self._upload_quota = BodyQuota(MAX_UPLOAD_BYTES, MAX_TOTAL_UPLOAD_BYTES)
        # One thread keeps the requests in order, and one decoded upload in memory at a time.
        self._planner = ThreadPoolExecutor(1, "planner")
        off: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
        self.app = app = FastAPI(openapi_url=None, telemetry=off)
        app.post("/v1/images/generations")(self._generations)
        app.post("/v1/images/edits")(self._edits)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.get("/metrics")(self._prometheus)
        app.get("/ready")(self._ready)
        app.get("/health")(self._health)
        for kind in (Refusal, HTTPException):
            app.add_exception_handler(kind, self._refused)

    def close(self) -> None:
        self._planner.shutdown(wait=False, cancel_futures=True)

    def _get_status(self) -> str:
        is_failing = self.state == "ready" and not self._health_monitor.is_healthy
        return "failing" if is_failing else self.state

    async def _generations(self, request: Request) -> Response:
        async def read(bounded: Request) -> Asked:
            return Generation.model_validate_json(await bounded.body())

        return await self._images(request, self._json_quota, read)

    async def _edits(self, request: Request) -> Response:
        async def read(bounded: Request) -> Asked:
            if not bounded.headers.get("content-type", "").lower().startswith("multipart/form-"):
                raise Refusal("Upload the image as multipart/form-data. No URL is fetched.")
            form = await bounded.form(max_files=4, max_fields=32)
            sent = {name: form.getlist(name) for name in form}
            alone = {name for name in sent if len(sent[name]) == 1} - {"image", "image[]"}
            return Edit.model_validate(sent | {name: form[name] for name in alone})

        return await self._images(request, self._upload_quota, read)

    async def _images(
        self, request: Request, quota: BodyQuota, read: Callable[[Request], Awaitable[Asked]]
    ) -> Response:
        start = time.perf_counter()
        body = LimitedBody(request, quota)
        try:
            gate.require_entry(request.headers, self._key)
            gate.require_length(request.headers, quota.max_body_bytes)
            if self.state != "ready":
                raise Refusal(f"The server is {self.state}.", status=503)
            self._line.require_room()
            asked = await read(body.request)
            self.active_request_count += 1
            try:
                response = await _unless_left(request, self._answer(asked, body, start))
            finally:
                self.active_request_count -= 1
        except ClientDisconnect:
            response = Response(status_code=_CANCELLED)
        except asyncio.CancelledError:  # by the end of the drain
            response = await self._refused(request, Refusal("The server has stopped.", status=503))
        except Exception as error:
            response = await self._refused(request, error)
        finally:
            await body.close()
        self._health_monitor.record_status(response.status_code)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _answer(self, asked: Asked, body: LimitedBody, start: float) -> Response:
        with self._line.place():
            order = await asyncio.wrap_future(self._planner.submit(self._menu.order, asked))
            await body.close()
            result, waited = await self._line.draw(order)
        response, encoding = await asyncio.to_thread(_response, order, result)
        stages = {
            "queue": waited,
            "pipeline": result.latency.pipeline_ms,
            "encode": encoding,
            "total": 1000 * (time.perf_counter() - start),
        }
        self._metrics.record(result.latency, stages)
        response.headers["Server-Timing"] = server_timing(result.latency, stages)
        return response

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(request)]})

    async def _model(self, request: Request, name: str) -> Response:
        card = self._card(request)
        if name != card["id"]:
            raise Refusal(f"The only model here is {card['id']}.", "model", 404)
        return JSONResponse(card)

    def _card(self, request: Request) -> dict[str, Any]:
        gate.require_entry(request.headers, self._key)
        card = {"id": self._menu.model, "object": "model", "created": self._started}
        return card | {"owned_by": "bytefusion", **self._menu.as_json()}

    async def _prometheus(self, request: Request) -> Response:
        gate.require_entry(request.headers, self._key)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _ready(self) -> Response:
        status = self._get_status()
        return JSONResponse({"status": status}, 200 if status == "ready" else 503)

    async def _health(self) -> Response:
        return JSONResponse({"status": self._get_status()})

    async def _refused(self, _request: Request, error: Exception) -> Response:
        refusal = self._as_refusal(error)
        status = refusal.status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        details = {"type": _ERROR_TYPES.get(status, kind), "param": refusal.field, "code": None}
        headers = {"Retry-After": str(self._line.retry_seconds)} if status in (429, 503) else {}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return JSONResponse({"error": {"message": str(refusal), **details}}, status, headers)

    def _as_refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, HTTPException):
            return Refusal(error.detail, status=error.status_code)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            field = ascii(first["loc"][0])[1:-1][:60] if first["loc"] else None
            cause = "Not a field here" if first["type"] == "extra_forbidden" else first["msg"]
            cause = "Upload a file, not its name" if "UploadFile" in cause else cause
            text = f"{field or 'The body'}: {cause}. This server has: {self._menu}."
            return Refusal(text, field)
        log.error("A request failed: %s", error, exc_info=error)
        return Refusal("Drawing failed. The server's log has the cause.", status=500)


async def _unless_left(request: Request, answer: Awaitable[Response]) -> Response:
    """Once the body has been read, all that can still be received is the client's leaving."""
    work, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        raise ClientDisconnect
    finally:
        work.cancel()
        leaving.cancel()


def _response(order: Order, result: Result) -> tuple[Response, float]:
    """With the milliseconds that it took to encode."""
    start, kind = time.perf_counter(), order.asked.output_format
    # PNG's default level takes several times as long, for files that are a tenth smaller.
    effort = {"compress_level": 1} if kind == "png" else {"quality": order.asked.output_compression}
    data = [
        {"b64_json": base64.b64encode(encoded(picture, kind, **effort)).decode(), "seed": seed}
        for picture, seed in zip(result.images, result.seeds, strict=True)
    ]
    size = "x".join(map(str, result.images[0].size))
    content = {"created": int(time.time()), "data": data, "output_format": kind, "size": size}
    response = JSONResponse(content | {"warnings": order.warnings})
    return response, 1000 * (time.perf_counter() - start)
