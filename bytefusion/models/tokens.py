"""Prompts as token ids."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer

from bytefusion.errors import BytefusionError
from bytefusion.models.checkpoint import Checkpoint
from bytefusion.models.emphasis import weighted
from bytefusion.notices import notices
from bytefusion.settings import MAX_CHUNKS
from bytefusion.store import Store

TEXT_ENCODERS = ("text_encoder", "text_encoder_2")
ENCODERS = {"unet": TEXT_ENCODERS, "refiner": ("refiner_text_encoder",)}  # that each UNet reads
MAX_CHARACTERS = 20_000
_FOREIGN = re.compile(r"<(lora|lyco|hypernet):|\bBREAK\b|(?<=[a-z]):\d\.\d+")  # other tools' syntax
# Three digits or more make no time and no usual ratio, so the integer may be meant as a weight.
_AMBIGUOUS_WEIGHT = re.compile(r"\b\d{3,}:[0-4]\)")


@dataclass(frozen=True)
class Tokens:
    """A prompt for one encoder, in padded chunks that it reads one at a time."""

    ids: Sequence[tuple[int, ...]]
    weights: Sequence[Sequence[float]]  # of each of those ids
    empty: tuple[int, ...]

    def chunk(self, index: int) -> tuple[int, ...]:
        """Empty ones follow the last, to match a longer prompt of the same image."""
        return self.ids[index] if index < len(self.ids) else self.empty


Prompt = Mapping[str, Tokens]  # by encoder


def chunks_of(*prompts: Prompt) -> int:
    return max(len(tokens.ids) for prompt in prompts for tokens in prompt.values())


def tokenizer_of(encoder: str) -> str:
    return encoder.replace("text_encoder", "tokenizer")


class Tokenizers:
    def __init__(self, checkpoint: Checkpoint, store: Store) -> None:
        self._checkpoint = checkpoint
        self.length: int = checkpoint.configs["text_encoder"]["max_position_embeddings"]
        encoders = [name for name in checkpoint.parts if "text_encoder" in name]
        self._tokenizers = {name: self._tokenizer(tokenizer_of(name), store) for name in encoders}
        self._empty = {name: tuple(own.encode("").ids) for name, own in self._tokenizers.items()}
        for tokenizer in self._tokenizers.values():
            tokenizer.no_padding()

    def __call__(self, prompt: str, second: str | None = None) -> Prompt:
        """`second` is for the base model's second encoder. A prompt is never cut short."""
        return {
            name: self._tokens(name, second if second and name == "text_encoder_2" else prompt)
            for name in self._tokenizers
        }

    def negative(self, prompt: str | None = None, second: str | None = None) -> Prompt:
        """Without the encoders that zeros stand in for."""
        zeros = self._checkpoint.zero_negatives if prompt is None and not second else ()
        left_out = {name for unet in zeros for name in ENCODERS[unet]}
        return {n: own for n, own in self(prompt or "", second).items() if n not in left_out}

    def _tokens(self, encoder: str, prompt: str) -> Tokens:
        if not isinstance(prompt, str) or re.search("[\ud800-\udfff]", prompt):
            raise BytefusionError(f"A prompt must be valid Unicode text, not {prompt!a:.60}.")
        _require_within(prompt, len(prompt), MAX_CHARACTERS, "characters")
        (text, by_letter), room, empty = weighted(prompt), self.length - 2, self._empty[encoder]
        encoding = self._tokenizers[encoder].encode(text, add_special_tokens=False)
        ids, each = encoding.ids, [by_letter[start] for start, _ in encoding.offsets]
        _require_within(prompt, len(ids), MAX_CHUNKS * room, "tokens")
        parts = [slice(first, first + room) for first in range(0, len(ids) or 1, room)]
        return Tokens(
            [(empty[0], *ids[part], *empty[1:])[: self.length] for part in parts],
            [[1, *each[part], *[1] * self.length][: self.length] for part in parts],
            empty,
        )

    def warn_of_unknown_words(self, prompts: list[str]) -> None:
        """For a model whose card lists all the words that it was trained on."""
        groups: dict[str, list[str]] = self._checkpoint.card.get("words", {})
        known = {word for words in groups.values() for word in words}
        plain = " ".join(weighted(prompt)[0] for prompt in prompts)
        if "((" in plain:
            notices.warning("Brackets alone are text, and stress nothing. Write (word:1.2).")
        if foreign := _FOREIGN.search(plain):
            notices.warning(
                "%r is read as plain text. LoRAs are an option, and each weight needs its own "
                "brackets, as in (word:1.2).",
                foreign[0],
            )
        if ambiguous := _AMBIGUOUS_WEIGHT.search(plain):
            notices.warning(
                "%r is read as plain text, like (16:9). For a weight, write %r.",
                ambiguous[0],
                ambiguous[0].replace(")", ".0)"),
            )
        used = dict.fromkeys(re.findall(r"\w+", plain.lower()))
        if known and (unknown := [word for word in used if word not in known]):
            notices.warning(
                "The %s model does not know: %s. It knows only these words:\n%s\n"
                "For any other prompt use SDXL: --model xl-1.0 (a 7 GB download).",
                self._checkpoint.name,
                ", ".join(unknown),
                "\n".join(f"  {group}: {', '.join(words)}" for group, words in groups.items()),
            )

    def _tokenizer(self, name: str, store: Store) -> Tokenizer:
        """transformers' own, kept in the cache, as importing transformers takes over a second."""
        files = self._checkpoint.parts[name].files

        def make(folder: Path) -> None:
            from transformers import CLIPTokenizer

            source = files[0].parent
            try:
                stock = CLIPTokenizer.from_pretrained(source, local_files_only=True)
                stock("", padding="max_length", max_length=self.length)  # sets up the padding
            except Exception as error:  # the tokenizers library raises plain Exception
                raise BytefusionError(f"Cannot read the tokenizer in {source}: {error}") from error
            (folder / "tokenizer.json").write_text(stock.backend_tokenizer.to_str(), "utf-8")

        inputs = {
            "files": [store.digest(path) for path in files],
            "length": self.length,
            "libraries": [version("transformers"), version("tokenizers")],
        }
        return Tokenizer.from_file(str(store.obtain("references", name, inputs, make).path))


def _require_within(prompt: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise BytefusionError(
            f"The prompt {textwrap.shorten(prompt[:200], 40)!r} is {count:,} {unit} long, "
            f"and the limit is {limit:,}. Shorten it."
        )
