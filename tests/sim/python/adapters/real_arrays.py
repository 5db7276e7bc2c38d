"""The search against PyTorch and JAX themselves, on host memory. Each is skipped where absent.

pytorch/test_host_arrays.py runs this file with each release, and scripts/gpu with what is there.
"""

import gc
import warnings
import weakref

import pytest

from ebbtide import _library
from ebbtide._why import holders

ELEMENTS = 1 << 18
BYTES = 4 * ELEMENTS


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def holders_of(*addresses, library="PyTorch", size_bytes=BYTES):
    """Searches for blocks at these addresses, all of one line."""
    _library.load()
    line = {"library": library, "purpose": None, "blocks": len(addresses), "kept_by": []}
    line |= {"live_bytes": size_bytes * len(addresses), "spilled_bytes": 0}
    blocks = [{"address": each, "size_bytes": size_bytes, "site": 0} for each in addresses]
    account = {"cards": [{"card": -1, "sites": [line], "blocks": blocks}], "notes": []}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        holders.fill_in(account, 30)
    assert not warned
    return [(each["kind"], each["remedy"], each["kept_bytes"]) for each in line["kept_by"]]


def test_a_modules_weights_and_gradients_have_their_usual_names(torch):
    model = torch.nn.ModuleDict({"body": torch.nn.Sequential(torch.nn.Linear(512, 512))})
    model.body(torch.ones(512)).sum().backward()
    weight, gradient = model.body[0].weight.data_ptr(), model.body[0].weight.grad.data_ptr()
    assert holders_of(weight) == [("local", "Delete `model.body[0].weight`", BYTES)]
    assert holders_of(gradient) == [("local", "Delete `model.body[0].weight.grad`", BYTES)]


def test_a_slice_keeps_the_whole_tensor(torch):
    head = torch.ones(ELEMENTS)[:10].detach()
    assert holders_of(head.data_ptr()) == [("view", "Replace `head` with a copy", BYTES)]


def test_a_list_of_losses_keeps_their_graphs(torch):
    weight, losses, addresses = torch.ones(ELEMENTS, requires_grad=True), [], []
    for _ in range(5):
        doubled = weight * 2
        activated = doubled.sin().relu()
        addresses += [doubled.data_ptr(), activated.data_ptr()]
        losses.append(activated.sum())
    del doubled, activated
    assert holders_of(*addresses) == [("autograd", "Detach what goes into `losses`", 10 * BYTES)]
    assert holders_of(weight.data_ptr()) == [("local", "Delete `weight`", BYTES)]
    sum(losses).backward()
    # It may have been given the memory of one of them.
    weight.grad = None
    assert holders_of(*addresses) == []


def test_a_graph_that_only_a_library_keeps_is_found(torch, monkeypatch):
    # Graphs come after all that the libraries have imported, however slow the machine is.
    monkeypatch.setattr(holders, "WORK_S", 30)
    doubled = torch.ones(ELEMENTS, requires_grad=True) * 2
    address = doubled.data_ptr()
    monkeypatch.setattr(torch.nn, "last_loss", doubled.sin().sum(), raising=False)
    del doubled
    assert holders_of(address) == [("library", None, BYTES)]


def test_what_a_custom_function_has_saved_is_in_the_graph(torch):
    addresses = []

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.extra, saved = value + 1, value + 2
            ctx.save_for_backward(saved)
            addresses.extend([ctx.extra.data_ptr(), saved.data_ptr()])
            return value * value

    loss = Square.apply(torch.ones(ELEMENTS, requires_grad=True)).sum()
    assert holders_of(*addresses) == [("autograd", "Detach `loss`", 2 * BYTES)]
    assert len(loss.grad_fn.next_functions[0][0].saved_tensors) == 1


def test_no_hook_checkpoint_or_override_runs(torch):
    from torch.utils.checkpoint import checkpoint

    calls = []

    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def noted(value):
        calls.append("ran")
        return value.sin()

    weight = torch.ones(ELEMENTS, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, noted):
        hooked = weight.cos().sum()
    recomputed = checkpoint(noted, weight, use_reentrant=False).sum()
    odd = [torch.ones(3).to_sparse(), torch.ones(3, device="meta"), torch.nn.UninitializedBuffer()]
    loud = torch.ones(ELEMENTS).as_subclass(Loud)
    address = loud.data_ptr()
    calls.clear()
    assert holders_of(address, 8) == [("local", "Delete `loud`", BYTES)]
    assert calls == []
    (hooked + recomputed).backward()
    assert calls == ["ran", "ran"] and odd


def test_searching_a_graph_keeps_none_of_it_alive(torch):
    gc.disable()
    try:
        doubled = torch.ones(ELEMENTS, requires_grad=True) * 2
        address, gone = doubled.data_ptr(), weakref.ref(doubled.untyped_storage())
        loss = doubled.sin().sum()
        del doubled
        assert holders_of(address) == [("autograd", "Detach `loss`", BYTES)]
        del loss
        assert gone() is None
    finally:
        gc.enable()


def test_jax_arrays_are_found_in_a_tree_and_in_a_library():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        state = {"layer": [jax.numpy.ones(ELEMENTS).block_until_ready(), jax.numpy.ones(3)]}
    state["layer"][1].delete()
    address = state["layer"][0].unsafe_buffer_pointer()
    assert holders_of(address, library="JAX") == [("local", "Delete `state['layer'][0]`", BYTES)]
    jax.kept = state.pop("layer")
    try:
        assert holders_of(address, library="JAX") == [("library", None, BYTES)]
    finally:
        del jax.kept
