"""An HTTP server with OpenAI's Images API, over engines that stay warm."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from bytefusion.errors import BytefusionError, require_extra
from bytefusion.pipelines.pipeline import Pipeline
from bytefusion.settings import Loras, Place
from bytefusion.values import several, whole

if TYPE_CHECKING:
    from bytefusion.workflows.serve.server import Server

_DEFAULTS = (
    *("steps", "guidance_scale", "guidance_rescale", "scheduler", "timestep_spacing"),
    *("negative_prompt", "refiner_start", "fast", "fast_calls"),
)


def serve(model: Place = "xl-1.0", **options: Any) -> None:
    """Serve until SIGTERM or Ctrl-C. It takes the arguments of `make_server`."""
    make_server(model, **options).run()


def make_server(
    model: Place = "xl-1.0",
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    sizes: str | Sequence[str] | None = None,
    named_loras: Mapping[str, Loras] | None = None,
    max_prompt_tokens: int | None = None,
    max_steps: int | None = None,
    any_guidance: bool = False,
    queue_size: int = 16,
    **options: Any,
) -> Server:
    """One that listens, and has yet to `run`.

    `options` are those of Pipeline.load, and the defaults for requests, such as `steps`.
    """
    require_extra("serve", "fastapi", "uvicorn", "python_multipart", "prometheus_client")
    from bytefusion.workflows.serve.gate import is_loopback
    from bytefusion.workflows.serve.menu import Menu
    from bytefusion.workflows.serve.server import Server, listen

    whole("--port", port, 0, 65535)
    whole("--queue-size", queue_size, 0, 10_000)
    api_key = (api_key or os.environ.get("BYTEFUSION_API_KEY", "")).strip() or None
    if api_key is None and not is_loopback(host):
        raise BytefusionError(
            f"--host {host} lets other machines in, so it needs an API key. "
            "Set BYTEFUSION_API_KEY to a long secret."
        )
    defaults = {name: options.pop(name) for name in _DEFAULTS if name in options}
    sides = {axis: options.pop(axis, None) for axis in ("width", "height")}
    for name, why in (
        ("controlnet", "a request has no control image"),
        ("low_vram", "its engines stay loaded"),
    ):
        if options.get(name):
            raise BytefusionError(f"The server takes no --{name.replace('_', '-')}, as {why}.")
    with ExitStack() as unless_made:
        listener = unless_made.enter_context(listen(host, port))
        stages = Pipeline.load(model, **options).stages
        listed = [size for text in several(sizes) for size in str(text).split(",")]
        if any(side is not None for side in sides.values()):
            own = stages.checkpoint.image_settings(**sides)
            listed.insert(0, f"{own.width}x{own.height}")
        limits = max_prompt_tokens, max_steps, any_guidance
        menu = Menu(stages, defaults, listed, named_loras or {}, *limits)
        unless_made.pop_all()
    return Server(menu, listener, queue_size, api_key)
