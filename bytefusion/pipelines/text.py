"""Prompts as a UNet reads them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bytefusion.models.components import Engine, Tensors
from bytefusion.models.tokens import ENCODERS, Prompt, Tokens

_KEPT_CHUNKS = 32


class Embeddings:
    """Keeps the last chunks that each text encoder has read."""

    def __init__(self) -> None:
        self._known: dict[str, dict[tuple[int, ...], Tensors]] = defaultdict(dict)

    def conditioning(
        self,
        engines: Mapping[str, Engine],
        denoiser: str,
        prompts: Sequence[Prompt],
        negative: Prompt | None,
        chunks: int,
    ) -> Tensors:
        """A row for each prompt and, before those, as many of `negative` if there is one."""
        outputs = []
        for name in ENCODERS[denoiser]:
            rows = [self._read(engines[name], name, prompt[name], chunks) for prompt in prompts]
            if negative is not None:
                if name in negative:
                    against = self._read(engines[name], name, negative[name], chunks)
                else:
                    against = {key: torch.zeros_like(value) for key, value in rows[0].items()}
                rows = [against] * len(rows) + rows
            outputs.append({key: torch.cat([row[key] for row in rows]) for key in rows[0]})
        return joined(*outputs)

    def _read(self, engine: Engine, name: str, tokens: Tokens, chunks: int) -> Tensors:
        """The chunks end to end, and the first one's pooled state."""
        each = [self._chunk(engine, name, tokens.chunk(index)) for index in range(chunks)]
        states: list[Tensor] = [outputs["hidden_states"] for outputs in each]
        for index, weights in enumerate(tokens.weights):
            if set(weights) != {1}:  # a weight scales a token's distance from an empty prompt's
                empty = self._chunk(engine, name, tokens.empty)["hidden_states"]
                states[index] = empty.lerp(states[index], empty.new_tensor(weights)[:, None])
        return each[0] | {"hidden_states": torch.cat(states, 1)}

    def _chunk(self, engine: Engine, name: str, ids: tuple[int, ...]) -> Tensors:
        known = self._known[name]
        known[ids] = known.pop(ids, {}) or engine({"input_ids": torch.tensor([ids]).int()})
        if len(known) > _KEPT_CHUNKS:
            del known[next(iter(known))]
        return known[ids]


def joined(*encoded: Tensors) -> Tensors:
    """The outputs of a UNet's text encoders as its inputs."""
    return {
        "encoder_hidden_states": torch.cat([outputs["hidden_states"] for outputs in encoded], -1),
        "text_embeds": encoded[-1]["text_embeds"],
    }
