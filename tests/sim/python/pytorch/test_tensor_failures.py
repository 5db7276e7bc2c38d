"""A request that does not fit fails as PyTorch's own would, and only after all has been tried."""

import pytest


def test_the_error_and_its_observers_are_pytorchs(torch):
    printed = torch.same_as_stock("""
        kept, seen = empty(600 * MIB), []
        torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures[:3]))
        for size in (600 * MIB, 500 * GIB):
            print(refusal(size).partition(" of which")[0])
        print(seen, cuda.memory_stats()["num_ooms"], "Tried to allocate more" in refusal(1 << 61))
        after = empty(100 * MIB)
        assert is_pooled(after) == is_managed()
    """)
    assert printed.startswith("CUDA out of memory. Tried to allocate 600.00 MiB")


def test_the_error_counts_the_pooled_blocks(managed):
    managed("""
        kept = empty(600 * MIB)
        text = refusal(600 * MIB)
        assert "Of the allocated memory 600.0 MiB is allocated by PyTorch" in text, text
        assert "expandable_segments" not in text
    """).passed_quietly()


def test_an_uncaught_error_gets_one_report(managed):
    outcome = managed("weights = empty(600 * MIB)\nempty(600 * MIB)", status=1)
    assert outcome.stderr.count("ebbtide: out of memory on GPU 0: asked for 600.0 MiB") == 1
    assert "Delete `weights` first" in outcome.stderr


def test_the_memory_fraction_binds(torch):
    torch.same_as_stock("""
        cuda.set_per_process_memory_fraction(0.25)
        kept = empty(200 * MIB)
        assert is_pooled(kept) == is_managed()
        print("256.00 MiB allowed" in refusal(100 * MIB), cuda.get_per_process_memory_fraction())
        with cuda.use_mem_pool(pool := cuda.MemPool()):
            refusal(100 * MIB)
        del kept
        kept = empty(250 * MIB)
        cuda.set_per_process_memory_fraction(1.0)
        more = empty(300 * MIB)
    """)


def test_a_fraction_from_before_install_binds_too(torch):
    torch.stock("""
        cuda.set_per_process_memory_fraction(0.25)
        early = empty(100 * MIB)
        ebbtide.install()
        late = empty(100 * MIB)
        assert is_pooled(late) and "allowed" in refusal(100 * MIB)
    """)


def test_the_fraction_counts_what_is_free_in_a_graphs_pool_until_that_goes(torch):
    torch.same_as_stock("""
        cuda.set_per_process_memory_fraction(0.5)
        source, graph = empty(MIB), cuda.CUDAGraph()
        with cuda.graph(graph):
            empty(400 * MIB)[:MIB].copy_(source)
        print(["allowed" in refusal(450 * MIB) for _ in range(2)])
        del graph
        empty(450 * MIB)
    """)


@pytest.mark.parametrize(("fraction", "segment_mib"), [(1.0, 900), (0.5, 480)])
def test_a_hole_from_before_install_is_used_with_no_reclaim(torch, fraction, segment_mib):
    torch.stock(f"""
        cuda.set_per_process_memory_fraction({fraction})
        empty({segment_mib} * MIB)
        pins_the_segment, collections = empty(2 * MIB), []
        ebbtide.install()
        gc.disable()
        gc.callbacks.append(lambda *_: collections.append(None))
        used = empty(10 * MIB)
        with busy(side := cuda.Stream()):
            used.record_stream(side)
            del used
            for _ in range(3):
                empty(400 * MIB)
        assert used_bytes() < ({segment_mib} + 8) * MIB, used_bytes()
        medium, small = [empty(4 * MIB) for _ in range(100)], [empty(MIB // 2) for _ in range(48)]
        assert not collections
    """)


def test_a_hole_that_a_tensor_cannot_use_does_not_lift_the_fraction(torch):
    torch.stock("""
        cuda.set_per_process_memory_fraction(0.5)
        empty(100 * MIB)
        pins_the_segment, kept = empty(2 * MIB), []
        ebbtide.install()
        try:
            while True:
                kept.append(empty(MIB))
        except torch.OutOfMemoryError:
            assert 400 <= len(kept) <= 412, len(kept)
    """)


def test_a_private_pool_that_came_first_has_no_such_holes(managed):
    managed("""
        with cuda.use_mem_pool(pool := cuda.MemPool()):
            empty(450 * MIB)
            pins_the_segment = empty(2 * MIB)
        assert all(map(is_pooled, [empty(100 * MIB) for _ in range(4)]))
    """).passed_quietly()


def test_with_room_to_spare_such_a_hole_takes_no_tensor_from_the_pool(torch):
    torch.stock("""
        empty(200 * MIB)
        pins_the_segment = empty(2 * MIB)
        ebbtide.install()
        assert is_pooled(empty(100 * MIB))
    """)


def test_the_limit_binds(torch):
    program = """
        kept = empty(300 * MIB)
        assert "out of memory" in refusal(300 * MIB) and used_bytes() < 512 * MIB
        del kept
        assert is_pooled(empty(450 * MIB))
    """
    torch.under_run(program, limit="512MiB").passed_quietly()


# PyTorch lets go of the GIL for the first, and keeps it for the second.
@pytest.mark.parametrize("make", ["empty(400 * MIB)", "torch.UntypedStorage(400 * MIB, device=0)"])
@pytest.mark.parametrize(
    ("setting", "env"),
    [
        ("pass", {}),
        ("cuda.set_per_process_memory_fraction(0.5)", {}),
        ("pass", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}),
    ],
    ids=["pooled", "under_a_fraction", "unpooled"],
)
def test_garbage_is_collected_before_a_failure(torch, make, setting, env):
    program = f"""
        {setting}
        gc.disable()
        for _ in range(6):
            model = torch.nn.Module()
            model.weight, model.cycle = {make}, [model]
            del model
        assert cuda.memory_stats()["num_ooms"] == 0
    """
    torch.under_run(program, env=env).passed_quietly()


def test_the_native_cache_is_emptied_for_a_pooled_tensor(managed):
    managed("""
        cuda.memory._record_memory_history(stacks="python")
        assert not is_pooled(empty(700 * MIB))
        cuda.memory._record_memory_history(None)
        assert is_pooled(empty(700 * MIB))
    """).passed_quietly()


def test_tensors_spill(torch):
    program = """
        kept = [empty(600 * MIB), empty(500 * MIB)]
        stats = ebbtide.stats()
        assert stats.live_bytes + stats.spilled_bytes == 1100 * MIB
        assert stats.shortfall_bytes <= stats.spilled_bytes <= stats.shortfall_bytes + 32 * MIB
        assert stats.moved_out_bytes == stats.spilled_bytes > 0
        assert cuda.memory_allocated() == 1100 * MIB
        assert "CUDA out of memory." in refusal(1000 * MIB)
    """
    torch.under_run(program, spill="1GiB")
