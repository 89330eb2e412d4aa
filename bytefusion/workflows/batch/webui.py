"""Lines of WebUI's "Prompts from file" script, such as `--prompt "a barn" --seed 7`."""

from __future__ import annotations

import shlex

from bytefusion.errors import BytefusionError

# The column that each option sets.
_COLUMNS = {
    "--prompt": "prompt",
    "--negative_prompt": "negative_prompt",
    "--seed": "seed",
    "--steps": "steps",
    "--cfg_scale": "guidance_scale",
    "--width": "width",
    "--height": "height",
    "--sampler_name": "scheduler",
}


def parse_option_line(line: str) -> dict[str, str]:
    """Return the line's cells. As in WebUI, a value is all the words up to the next option."""
    if not line.lstrip().startswith("--"):
        raise BytefusionError(
            'It has options after plain text. Write it as --prompt "a barn" --seed 7, or use CSV.'
        )
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise BytefusionError(f"Its options cannot be parsed: {str(error).lower()}.") from None
    option_words: dict[str, list[str]] = {}
    current_words: list[str] = []
    for word in words:
        if not word.startswith("--"):
            current_words.append(word)
            continue
        name, equals_sign, value = word.partition("=")
        option = "--" + name[2:].lower().replace("-", "_")
        if option not in _COLUMNS:
            raise BytefusionError(f"It has {name!r:.40}, which is none of {', '.join(_COLUMNS)}.")
        if option in option_words:
            raise BytefusionError(f"It has {option} twice.")
        current_words = [value] if equals_sign else []
        option_words[option] = current_words
    for option, values in option_words.items():
        if not values:
            raise BytefusionError(f"Its {option} has no value.")
    return {_COLUMNS[option]: " ".join(values) for option, values in option_words.items()}
