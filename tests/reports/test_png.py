from unicodedata import category

from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bytefusion.reports import png


@given(st.text(), st.none() | st.text(), st.text())
def test_any_text_stays_text(tmp_path_factory, prompt, negative, model):
    folder = tmp_path_factory.mktemp("png")
    text = png.parameters(prompt, negative, {"Steps": 3, "Model": model})
    image = png.attach(Image.new("RGB", (8, 8)), text)
    paths = [png.save_new(image, folder, prompt, 0) for _ in range(2)]
    assert sorted(folder.iterdir()) == sorted(set(paths))
    assert len(set(paths)) == 2
    for path in paths:
        with Image.open(path) as saved:
            lines = saved.text["parameters"].split("\n")
        assert len(lines) == (2 if negative is None else 3)
        assert not [character for character in "".join(lines) if category(character) == "Cc"]
        if prompt.isprintable():
            assert lines[0].split() == prompt.split()
        assert lines[-1].startswith("Steps: 3, Model: ")


def test_section_labels_and_control_characters_do_not_change_the_format():
    settings = {"Steps": 3, "Model": "a\x9b\udce9"}
    assert png.parameters("Negative prompt: a\0", "\x1b[2J\nSteps: 9", settings).split("\n") == [
        r"Negative prompt : a\u0000",
        r"Negative prompt: \u001b[2J Steps : 9",
        r'Steps: 3, Model: "a\u009b\udce9"',
    ]
