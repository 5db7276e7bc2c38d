"""What the commands, a recording and the process itself say of spilling."""

import re

import pytest

from support import MIB
from support.control import force_moves
from support.processes import output_of

LIMIT_MIB = 256
BLOCK_MIB = 160
FIGURES = ("peak_spilled_bytes", "moved_out_bytes", "moved_back_bytes", "shortfall_bytes")


@pytest.fixture
def recording(tmp_path):
    return tmp_path / "run.ebbtide"


@pytest.fixture
def tenant(house, recording):
    """An old block from one line, and a new one from another that does not fit beside it."""
    run = house.run(limit=f"{LIMIT_MIB}MiB", spill="1GiB", record=recording)
    return house.tenant(run).holding(BLOCK_MIB, "plain").holding(BLOCK_MIB, "ordered")


def card_of(house, tenant):
    (card,) = house.json("why", tenant.pid)["cards"]
    return card


def test_why_names_the_old_line_as_spilled_and_still_sums_to_the_drivers_figure(house, tenant):
    card = card_of(house, tenant)
    missing_bytes = (2 * BLOCK_MIB - LIMIT_MIB) * MIB + card["context_bytes"]
    assert missing_bytes <= card["spilled_bytes"] <= missing_bytes + 32 * MIB
    assert card["shortfall_bytes"] == pytest.approx(missing_bytes, abs=16 * MIB)
    assert card["spilled_bytes"] <= card["peak_spilled_bytes"] <= card["moved_out_bytes"]
    assert card["live_bytes"] + card["spilled_bytes"] == 2 * BLOCK_MIB * MIB
    assert card["held_bytes"] + card["context_bytes"] == card["driver_bytes"]

    old, new = sorted(card["sites"], key=lambda line: -line["spilled_bytes"])
    assert (old["spilled_bytes"], new["spilled_bytes"]) == (card["spilled_bytes"], 0)
    assert old["place"]["line"] > new["place"]["line"], "the plain request is on the later line"
    for block in card["blocks"]:
        assert block["spilled_bytes"] == card["sites"][block["site"]]["spilled_bytes"]

    text = house.ebbtide("why", tenant.pid).stdout
    spilled = f"{card['spilled_bytes'] / MIB:.1f} MiB"
    assert re.search(rf"requests.h:{old['place']['line']} +{spilled} more spilled", text), text
    assert "The program needed " in text


def test_ps_has_the_columns_only_once_a_process_has_spilled(house):
    tenant = house.tenant(house.run(limit=f"{LIMIT_MIB}MiB", spill="1GiB")).holding(BLOCK_MIB)
    assert "SPILLED" not in house.ebbtide("ps").stdout
    card = card_of(house, tenant.holding(BLOCK_MIB))
    (process,) = house.json("ps")["cards"][0]["processes"]
    assert [process["account"][name] for name in FIGURES] == [card[name] for name in FIGURES]
    shown = [card[f"{name}_bytes"] // MIB for name in ("spilled", "peak_spilled", "moved_out")]
    pattern = r"SPILLED +MAX-SPILLED +MOVED .*\n.* {} MiB +{} MiB +{} MiB +running".format(*shown)
    assert re.search(pattern, house.ebbtide("ps").stdout)


def test_the_last_line_and_the_recording_tell_the_same(house, tenant, recording):
    # This reads both blocks, and the old one comes back once the new one has gone.
    assert tenant("drop") == 0
    card = card_of(house, tenant)
    assert card["spilled_bytes"] == 0 < card["moved_back_bytes"]
    tenant.end()
    _first_spill, last = tenant.log.read_text().splitlines()
    needed = f"The program needed {card['shortfall_bytes'] / MIB:.1f} MiB more"
    assert last.startswith(f"ebbtide: GPU 0: {needed}")
    assert "Moving pages took " in last

    report = house.json("report", recording)
    (recorded,) = report["recordings"][0]["cards"]
    assert [recorded[name] for name in FIGURES] == [card[name] for name in FIGURES]
    assert recorded["peak"]["live_bytes"] == 2 * BLOCK_MIB * MIB
    (finding,) = (each for each in report["findings"] if each["kind"] == "spill")
    assert last.endswith(finding["text"])
    assert finding["text"] in output_of([house.command, "report", recording])


def test_a_process_that_has_not_spilled_says_nothing_and_nor_does_a_fork(house, tenant):
    assert tenant("fork_child")
    assert "The program needed" not in tenant.log.read_text()
    roomy = house.tenant(house.run(spill="1GiB")).holding(BLOCK_MIB)
    roomy.end()
    assert roomy.log.read_text() == ""


def test_a_process_that_has_only_made_way_does_not_say_that_it_needed_more(house):
    idle = house.tenant(house.run(spill="1GiB")).holding(BLOCK_MIB)
    force_moves(house.directory)
    idle.end()
    last = idle.log.read_text().splitlines()[-1]
    assert last.startswith(f"ebbtide: GPU 0: Up to {BLOCK_MIB}.0 MiB spilled to the host, to make")
