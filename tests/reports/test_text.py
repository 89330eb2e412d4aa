from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bytefusion.reports.layers import Finding
from bytefusion.reports.profile import Profile
from bytefusion.reports.text import format_log_text, shorten_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /data/photos/a.png: gone.", "Cannot read a.png: gone."),
        ("--lora '/project/loras/a.bin:0.5' --vae /b/c", "--lora 'loras/a.bin:0.5' --vae c"),
        ("INT8 /data/a.toml runs Q/DQ and/or 1 / 2", "INT8 a.toml runs Q/DQ and/or 1 / 2"),
        ("See https://example.com/a/b or ../c/d", "See https://example.com/a/b or ../c/d"),
    ],
)
def test_absolute_paths_are_shortened(text, expected):
    assert shorten_paths(text, Path("/project")) == expected


def test_a_directory_with_spaces_is_removed_whole(tmp_path):
    (tmp_path / "My Photos").mkdir()
    text = f"{tmp_path}/My Photos/a b.png is not PNG/JPEG"
    assert shorten_paths(text, Path("/project")) == "a b.png is not PNG/JPEG"


def test_the_profile_page_has_no_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fix = f"bytefusion tune --model /data/models/sdxl --cache-dir {tmp_path}/cache"
    finding = Finding("slower", "UNet in INT8 /data/recipe.toml is slower.", "Tune it", fix)
    page = Profile("sdxl", "torch", {}, [finding]).html()
    assert "bytefusion tune --model sdxl --cache-dir cache<" in page
    assert "/data" not in page


@given(st.text("a\n\r\x1b\x85\u2028"))
def test_logged_text_cannot_start_a_line(text):
    formatted = format_log_text(text)
    assert all(line.startswith("    ") for line in formatted.splitlines()[1:])
    assert "\x1b" not in formatted
