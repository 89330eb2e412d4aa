import pytest
from tqdm import tqdm

from bytefusion import progress


@pytest.fixture
def clock(monkeypatch):
    """The simulated time in seconds, at index 0."""
    seconds = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: seconds[0])
    return seconds


def test_a_log_gets_one_plain_line_per_interval(clock, capsys):
    with progress.progress_bar("Calibrating", 50, done=10) as bar:
        for _ in progress.counted(range(40), bar):
            clock[0] += 1
    assert capsys.readouterr().err == (
        "Calibrating: 26 of 50, 00:22 left\nCalibrating: 41 of 50, 00:08 left\n"
    )


def test_a_job_with_no_finished_item_reports_no_estimate(clock, capsys):
    with progress.progress_bar("Building UNet", 6) as bar:
        clock[0] = 60
        bar.update(0)
    assert capsys.readouterr().err == "Building UNet: 0 of 6\n"


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress.progress_bar("Denoising", 3) as bar:
        assert isinstance(bar, tqdm)
