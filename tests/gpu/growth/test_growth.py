"""Leaks are found with no marks in loops that a library runs, and the context's growth is named."""

import json
import sys
from pathlib import Path

import pytest

from support import MIB
from support.needs import need_modules
from support.sites import Recorded, line_of, place

pytestmark = pytest.mark.real_card

SOURCE = Path(__file__).with_name("loops.py")
NEEDS = {
    "trainer": ["torch", "transformers", "accelerate"],
    "lightning": ["torch", "transformers", "pytorch_lightning"],
    "jax": ["jax"],
    "generation": ["torch", "transformers"],
}
LOCAL_ARRAY = '''\
import json, cupy, ebbtide
kernel = cupy.RawKernel("""extern "C" __global__ void deep(int *out) {
    volatile int array[4096];
    for (int i = 0; i < 4096; i++) array[i] = i;
    *out = array[*out];
}""", "deep")
kernel((1,), (1,), (cupy.zeros(1, "i"),))
print(json.dumps(ebbtide.why()["cards"][0]["context"]))
'''


def growth(real, folder, loop, how):
    need_modules(*NEEDS[loop])
    recorded = Recorded(real, folder, sys.executable, SOURCE, loop, how)
    assert recorded.outcome.status == 0, recorded.outcome.stderr
    return recorded.card["growth"]


@pytest.mark.parametrize("loop", ["trainer", "lightning", "jax"])
def test_a_leak_is_found_with_its_line_and_layer(real_with_wheel, tmp_path, loop):
    (leak,) = growth(real_with_wheel, tmp_path, loop, "leak")
    assert place(leak) == line_of(SOURCE, loop)
    if loop != "jax":
        assert leak["inner"]["function"] in ("BertOutput.forward", "forward")


@pytest.mark.parametrize(
    ("loop", "how"),
    [("trainer", "warming"), ("lightning", "sound"), ("jax", "sound"), ("generation", "sound")],
)
def test_a_sound_loop_has_no_growth(real_with_wheel, tmp_path, loop, how):
    assert growth(real_with_wheel, tmp_path, loop, how) == []


# Other processes' requests would blur the readings of free memory.
@pytest.mark.whole_card
def test_local_memory_is_named_with_its_kernel_and_line(real_with_wheel):
    need_modules("cupy")
    outcome = real_with_wheel.run(sys.executable, "-c", LOCAL_ARRAY)
    assert outcome.status == 0, outcome.stderr
    sources = [it for cause in json.loads(outcome.stdout) for it in cause["sources"]]
    (local,) = (it for it in sources if it["what"] == "local memory")
    assert (local["name"], local["place"]["line"]) == ("deep", 7)
    assert local["local_bytes"] >= 16 << 10
    assert local["context_bytes"] >= 128 * MIB
