"""The requests of OpenAI's Images API, with our further fields, and their limits."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, model_validator

from bytefusion.settings import MAX_SEED

MAX_IMAGES = 10
MAX_GUIDANCE = 50
MAX_JSON_BYTES = 2**20
MAX_UPLOAD_BYTES = 32 * 2**20
# Of all the bodies that are being received or decoded.
MAX_TOTAL_JSON_BYTES = 64 * 2**20
MAX_TOTAL_UPLOAD_BYTES = 128 * 2**20
MAX_UPLOAD_PIXELS = 25_000_000

# How errors name what the command line has options for.
FIELDS = {"input_image": "image"} | {
    name: name for name in ("steps", "seed", "guidance_scale", "mask", "strength")
}


class Asked(BaseModel):
    """OpenAI's fields that mean nothing for SDXL take only the values that ask for nothing."""

    model_config = ConfigDict(extra="forbid")

    prompt: str
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str = "auto"
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    quality: Literal["auto", "standard"] = "auto"
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto"] = "auto"
    partial_images: int = Field(0, ge=0, le=0)
    stream: bool = False
    user: str | None = None
    safety_identifier: str | None = None

    seed: int | None = Field(None, ge=0, le=MAX_SEED - MAX_IMAGES)
    steps: int | None = None
    guidance_scale: float | None = Field(None, ge=0, le=MAX_GUIDANCE)
    negative_prompt: str | None = None
    lora: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Generation(Asked):
    model_config = ConfigDict(strict=True)  # true is not one step


class Edit(Asked):
    image: list[UploadFile] = []
    listed: list[UploadFile] = Field([], alias="image[]")  # as OpenAI's clients send a list
    mask: UploadFile | None = None
    strength: float | None = None
