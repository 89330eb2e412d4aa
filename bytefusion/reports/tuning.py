"""What `tune` measured, and the recipe that it chose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bytefusion.reports.table import table

MARGIN = 1.03  # by which 8 bits must beat float, which loses no quality, to be worth choosing


@dataclass(frozen=True)
class Trial:
    name: str
    recipe: str  # the file's text
    ms_per_image: float | None = None  # None if it failed
    psnr: float | None = None  # the mean; None for float, which the others are held against
    worst_psnr: float | None = None
    failure: str | None = None

    def holds(self, min_psnr: float) -> bool:
        return self.psnr is not None and self.psnr >= min_psnr


def fastest(trials: Sequence[Trial], min_psnr: float) -> Trial:
    """The first of `trials` is float."""
    floats, *others = trials
    times = {
        trial: MARGIN * trial.ms_per_image
        for trial in others
        if trial.ms_per_image and trial.holds(min_psnr)
    }
    times[floats] = floats.ms_per_image or 0
    return min(times, key=times.__getitem__)


@dataclass(frozen=True)
class Tuning:
    conditions: str
    backend: str
    min_psnr: float
    trials: Sequence[Trial]  # float first
    steady: bool = True  # whether a second timing agreed with the first

    @property
    def best(self) -> Trial:
        return fastest(self.trials, self.min_psnr)

    @property
    def recipe(self) -> str:
        """The text of a file for `--recipe`."""
        notes = f"{self.conditions}\n{self.conclusion}".splitlines()
        printable = ("".join(filter(str.isprintable, note)) for note in notes)
        return "".join(f"# {note}\n" for note in printable) + self.best.recipe

    @property
    def conclusion(self) -> str:
        doubt = "\nA second timing disagreed, so this may be chance. Tune again on an idle machine."
        return self._answer() + ("" if self.steady else doubt)

    def _answer(self) -> str:
        (floats, *others), best, floor = self.trials, self.best, f"{self.min_psnr:g} dB"
        if best is not floats:
            speed = f"{self._speed(best)} as fast as {floats.name}"
            return f"Fastest at {floor} or more: {best.name}, {speed}, at {best.psnr:.1f} dB."
        if not others:
            return f"{floats.name} is the answer: {self.backend} has no 8-bit kernels here."
        if fastest(self.trials, 0) is floats:
            return f"{floats.name} is the answer: no 8-bit recipe is clearly faster here."
        return f"{floats.name} is the answer: no 8-bit recipe is both faster and holds {floor}."

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"best": self.best.name, "conclusion": self.conclusion}

    def _speed(self, trial: Trial) -> str:
        floats, own = self.trials[0].ms_per_image, trial.ms_per_image
        return f"{floats / own:.2f}x" if floats and own else ""

    def __str__(self) -> str:
        rows = [["Recipe", "ms/image", "Speed", "PSNR dB", "worst", ""]]
        for trial in self.trials:
            note = "chosen" if trial is self.best else (trial.failure or "").partition("\n")[0]
            if trial.psnr is not None and trial.psnr < self.min_psnr:
                note = "below the floor"
            figures = trial.ms_per_image, trial.psnr, trial.worst_psnr
            ms, *scores = ("" if figure is None else f"{figure:,.1f}" for figure in figures)
            rows.append([trial.name, ms, self._speed(trial), *scores, note])
        return f"{self.conditions}\n{table(rows, '<>>>><')}\n\n{self.conclusion}"
