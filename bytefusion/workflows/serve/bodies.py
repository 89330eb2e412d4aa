"""Limits on request bodies: each one's size and transfer rate, and the size of all together."""

from __future__ import annotations

import asyncio

from fastapi import Request
from starlette.types import Message

from bytefusion.workflows.serve import gate
from bytefusion.workflows.serve.menu import Refusal

MIN_BYTES_PER_SECOND = 8 * 2**10
TIMEOUT_SECONDS = 30  # how far a body may fall behind that rate


class BodyQuota:
    """Counts the bytes of the bodies that are being received or decoded on one route."""

    def __init__(self, max_body_bytes: int, max_total_bytes: int) -> None:
        self.max_body_bytes = max_body_bytes
        self._max_total_bytes = max_total_bytes
        self.total_bytes = 0

    def reserve_bytes(self, byte_count: int) -> None:
        if self.total_bytes + byte_count > self._max_total_bytes:
            raise Refusal(
                f"Unfinished requests fill the limit of {self._max_total_bytes:,} bytes. "
                "Try again.",
                status=429,
            )
        self.total_bytes += byte_count

    def release_bytes(self, byte_count: int) -> None:
        self.total_bytes -= byte_count


class LimitedBody:
    """`request` is the original one, with a body that obeys the limits whatever its headers say."""

    def __init__(self, request: Request, quota: BodyQuota) -> None:
        self.request = Request(request.scope, self._receive_message)
        self._receive = request.receive
        self._quota = quota
        self._byte_count = 0
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + TIMEOUT_SECONDS

    async def close(self) -> None:
        """Delete the uploaded files and release the quota. Further calls do nothing."""
        self._quota.release_bytes(self._byte_count)
        self._byte_count = 0
        await self.request.close()

    async def _receive_message(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise Refusal(
                f"The request's body stalled, or arrived at under {MIN_BYTES_PER_SECOND:,} bytes "
                "a second.",
                status=408,
            ) from None
        chunk_size = len(message.get("body", b""))
        if self._byte_count + chunk_size > self._quota.max_body_bytes:
            raise gate.too_large(self._quota.max_body_bytes)
        self._quota.reserve_bytes(chunk_size)
        self._byte_count += chunk_size
        # Capped, so that a fast start does not pay for a long stall.
        extended_deadline = self._deadline + chunk_size / MIN_BYTES_PER_SECOND
        self._deadline = min(extended_deadline, self._loop.time() + TIMEOUT_SECONDS)
        return message
