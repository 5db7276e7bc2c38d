"""The page of `ebbtide report --html`, in a browser."""

import pytest

from support import EBBTIDE, MIB, ROOT, recordings
from support.browser import CHROMIUM, open_browser
from support.needs import lacks_a_tool
from support.processes import run
from support.recordings import ALLOCATE, CARD, END, FRAME, HEADER, MARK, MOVES, SITE, recording

SAMPLE = ROOT / "crates/ledger/samples/version-1.ebbtide"
HOSTILE = "</script><!--<img src=x onerror=alert(1)>\"'&amp;${x}{data}"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not CHROMIUM:
        lacks_a_tool("no Chromium")
    with open_browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(tab, tmp_path):
    """Opens the page of some recordings. It must load nothing else, and never complain."""
    page = tmp_path / "page.html"

    def show(*files, **options):
        outcome = run([EBBTIDE, "report", *files, "--html", page])
        assert (outcome.status, outcome.stderr) == (0, "")
        tab.open(page, **options)

    yield show
    assert tab.complaints() == []
    urls = {event["request"]["url"] for event in tab.events("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}


def test_findings_come_first_and_the_licence_is_kept(tab, show, tmp_path):
    show(SAMPLE)
    assert tab.texts("h2")[0] == "Findings"
    assert tab.texts("#findings p")[0].startswith("cuBLAS at solve.f90:21 grows by 64.1 MiB")
    assert tab.texts("#legend li") == ["program", "cuBLAS", "held", "driver's figure"]
    assert "Permission is hereby granted" in (tmp_path / "page.html").read_text()


def test_the_timeline_zooms_and_tells_levels(tab, show):
    show(SAMPLE)
    span = "shown.plot.scales.x.max - shown.plot.scales.x.min"
    assert tab.value(span) == pytest.approx(4)
    tab.drag(".u-over", 0.1, 0.3)
    assert tab.value(span) == pytest.approx(0.8, abs=0.02)
    tab.click("#zoom-out")
    assert tab.value(span) == pytest.approx(4)

    # Between the first two calls, and nearer to the second.
    tab.drag(".u-over", 0.36, 0.36)
    assert tab.texts("#legend b")[:2] == ["880.0 MiB", "64.1 MiB"]
    assert "solve" in tab.texts("#timeline-note")[0]


def test_the_flame_graph_zooms_and_shows_inner_calls(tab, show):
    show(SAMPLE)
    everything = tab.texts("#flame button")
    assert "cuBLAS · 256.5 MiB · grows" in everything
    tab.click("#flame button[title^='solve.f90:21']")
    assert len(tab.texts("#flame button")) == 4
    tab.click("#flame button")
    assert tab.texts("#flame button") == everything
    tab.click("#inner")
    assert "cublasCreate_v2 · 256.5 MiB · grows" in tab.texts("#flame button")


def test_the_flame_graph_opens_down_to_the_layer_that_grows(tab, show, tmp_path):
    frames = [
        (FRAME, "linear", "/v/site-packages/torch/nn/functional.py", 1, ""),
        (FRAME, "Output.forward", "/v/site-packages/models/bert.py", 2, ""),
        (FRAME, "<module>", "train.py", 3, ""),
    ]
    step = [(MARK, 1000, "step"), (ALLOCATE, 1000, 0, 2, 8 * MIB, 0, 0)]
    (tmp_path / "leak").write_bytes(
        recording(
            (HEADER, "", 0, 1, "", 0, "", 0),
            (CARD, 0, "", 1024 * MIB),
            *frames,
            (SITE, 0, "PyTorch", "", 1, 2, 3, 0, 1, 2),
            *(step * 4),
        )
    )
    show(tmp_path / "leak")
    assert tab.texts("#flame button")[-1] == "bert.py:2 Output.forward · 32.0 MiB · grows"


def test_it_follows_the_theme_and_fits_a_narrow_window(tab, show):
    show(SAMPLE, width=400)
    assert tab.value("document.documentElement.scrollWidth") <= 400
    looks = "[getComputedStyle(document.body).color, shown.plot.ctx.canvas.toDataURL()]"
    light = tab.value(looks)
    tab.prefer("dark")
    tab.value("null")
    assert all(old != new for old, new in zip(light, tab.value(looks), strict=True))


def test_a_spill_is_a_finding_and_a_line_of_the_timeline(tab, show, tmp_path):
    (tmp_path / "spills").write_bytes(
        recording(
            (HEADER, "", 0, 1, "", 0, "", 0),
            (CARD, 0, "", 1024 * MIB),
            (recordings.SAMPLE, 1000, 0, 1000 * MIB, 0, 0),
            (MOVES, 0, *(mib * MIB for mib in (100, 200, 300, 200, 0)), 10**9, 150 * MIB),
            (END, 1000),
        )
    )
    show(tmp_path / "spills")
    assert tab.texts("#findings p") == [
        "The program needed 150.0 MiB more GPU memory, and up to 200.0 MiB spilled to the host. "
        "Moving pages took 1.0 s: 300.0 MiB to the host, 200.0 MiB back."
    ]
    tab.click(".u-over")
    assert tab.texts("#legend li") == ["held1000.0 MiB", "spilled100.0 MiB"]


def test_hostile_names_stay_text(tab, show, tmp_path):
    hostile = tmp_path / "<img src=x onerror=alert(2)>"
    step = [(MARK, 1000, HOSTILE), (ALLOCATE, 1000, 0, 2, 8192 * MIB, 0, 0)]
    hostile.write_bytes(
        recording(
            (HEADER, HOSTILE, 0, 1, HOSTILE, 0, HOSTILE, 1, HOSTILE),
            (CARD, 0, HOSTILE, 1 << 36),
            (FRAME, HOSTILE, HOSTILE, 7, HOSTILE),
            (SITE, 0, HOSTILE, HOSTILE, 1, 0, 1, 0),
            *(step * 4),
            (END, 1000),
        )
    )
    show(hostile, SAMPLE)
    tab.click(".u-over")
    for part in ("title", "h1", "#findings", "#views", "#legend", "#timeline-note", "#flame", "td"):
        assert any(HOSTILE in text for text in tab.texts(part)), part
    assert tab.texts("#files code")[0] == str(hostile)
    assert (len(tab.texts("script")), tab.texts("img")) == (3, [])

    tab.click("#findings li:nth-child(2) button")
    assert tab.texts("#legend li")[0].startswith("program")


@pytest.mark.parametrize("cards", [[], [(CARD, 0, "", 0)]])
def test_a_recording_with_no_events_says_so(tab, show, tmp_path, cards):
    (tmp_path / "idle").write_bytes(recording((HEADER, "", 0, 1, "", 0, "", 0), *cards))
    show(tmp_path / "idle")
    assert tab.texts("#findings li") == ["No GPU memory was allocated."]
