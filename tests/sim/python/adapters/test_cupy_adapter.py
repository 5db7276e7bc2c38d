"""The CuPy adapter, against a stand-in."""

import pytest


def test_the_default_pool_tells_the_truth(managed):
    managed("""
        import cupy, ebbtide
        pool = cupy.get_default_memory_pool()
        assert isinstance(pool, cupy.cuda.MemoryPool)
        arrays = [cupy.cuda.alloc(64 * MIB), pool.malloc(1), cupy.cuda.alloc(0)]
        assert pool.used_bytes() == 64 * MIB + 512 and ebbtide.stats().forwarded_bytes == 0
        del arrays
        assert pool.used_bytes() == 0 < pool.n_free_blocks()
        assert pool.total_bytes() == pool.free_bytes() >= 64 * MIB
        pool.free_all_blocks()
        assert pool.total_bytes() == pool.n_free_blocks() == ebbtide.stats().held_bytes == 0
    """)


def test_a_new_thread_gets_a_context_and_pooled_memory(managed):
    managed("""
        import cupy
        arrays = [on_a_thread(lambda: cupy.cuda.alloc(MIB)) for _ in range(2)]
        assert [type(array.mem.owner).__name__ for array in arrays] == ["Block"] * 2
    """)


def test_arrays_from_before_install_are_counted_capped_and_given_back(python):
    python.plain("""
        import cupy, ebbtide
        old = cupy.cuda.alloc(300 * MIB)
        ebbtide.install()
        pool = cupy.get_default_memory_pool()
        pool.set_limit(400 * MIB)
        new = cupy.cuda.alloc(50 * MIB)
        assert pool.used_bytes() == 350 * MIB
        with raises(cupy.cuda.OutOfMemoryError): cupy.cuda.alloc(100 * MIB)
        del old
        cupy.cuda.alloc(300 * MIB)
        assert ebbtide.trim() > 500 * MIB
    """)


@pytest.mark.parametrize("how", ["variable", "call"])
def test_cupys_limit_caps_cupy_alone(managed, how):
    program = f"""
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        if {how == "call"}: pool.set_limit(size=100 * MIB)
        tensor = torch.Tensor(200 * MIB)
        with raises(cupy.cuda.OutOfMemoryError): cupy.cuda.alloc(101 * MIB)
        gc.disable()
        for _ in range(3): Cycle(cupy.cuda.alloc(100 * MIB))
        assert pool.get_limit() == 100 * MIB
        pool.set_limit(0)
        cupy.cuda.alloc(200 * MIB)
    """
    managed(program, {"CUPY_GPU_MEMORY_LIMIT": 100 << 20} if how == "variable" else {})


def test_each_stage_of_reclaim_runs_only_when_the_earlier_ones_fail(managed):
    managed("""
        import cupy, torch
        gc.disable()
        cupy.plans.append(cupy.cuda.alloc(300 * MIB))
        Cycle(cupy.cuda.alloc(300 * MIB))
        torch.Tensor(300 * MIB)
        pool = cupy.get_default_memory_pool()
        with raises(cupy.cuda.OutOfMemoryError): cupy.cuda.alloc(2048 * MIB)
        assert torch.cuda.cache
        arrays = [cupy.cuda.alloc(300 * MIB)]
        assert not torch.cuda.cache and pool.used_bytes() == 900 * MIB
        arrays.append(cupy.cuda.alloc(300 * MIB))
        assert cupy.plans
        arrays.append(cupy.cuda.alloc(300 * MIB))
        assert not cupy.plans
        with raises(cupy.cuda.OutOfMemoryError): cupy.cuda.alloc(300 * MIB)
    """)


def test_plans_stay_once_anything_was_captured(managed):
    managed("""
        import cupy
        cupy.plans.append(cupy.cuda.alloc(600 * MIB))
        stream = cupy.cuda.Stream()
        stream.begin_capture()
        stream.end_capture()
        with raises(cupy.cuda.OutOfMemoryError): cupy.cuda.alloc(600 * MIB)
        assert cupy.plans
    """)


def test_spilling_does_not_collect_garbage_for_each_block(managed):
    program = """
        import cupy, ebbtide
        gc.disable()
        passes = []
        # The pause between collections is a multiple of their cost, so this makes it a long one.
        gc.callbacks.append(lambda phase, _: (passes.append(phase), time.sleep(0.1)))
        arrays = [cupy.cuda.alloc(8 * MIB) for _ in range(30)]
        assert ebbtide.stats().spilled_bytes >= 100 * MIB
        assert 1 <= passes.count("start") <= 2
    """
    managed(program, limit="128MiB", spill="256MiB")


def test_memory_hooks_see_allocations(managed):
    managed("""
        import cupy, ebbtide
        cupy.cuda.alloc(MIB)
        fast = cupy.cuda.get_allocator()
        with cupy.cuda.MemoryHook() as hook:
            array = cupy.cuda.alloc(2 * MIB)
        cupy.cuda.alloc(MIB)
        assert hook.sizes == [2 * MIB] and cupy.cuda.get_allocator() is fast
        assert cupy.get_default_memory_pool().used_bytes() == 2 * MIB
    """)


def test_the_users_allocator_wins(python):
    outcome = python.plain("""
        import cupy, ebbtide
        theirs = cupy.cuda.MemoryPool().malloc
        cupy.cuda.set_allocator(theirs)
        ebbtide.install()
        assert cupy.cuda.get_allocator() is theirs
    """)
    assert "ebbtide: CuPy: it keeps the allocator that you set" in outcome.messages


def test_with_no_pool_its_own_is_emptied_until_something_is_captured(managed):
    program = """
        import cupy, ebbtide
        pool = cupy.get_default_memory_pool()
        cupy.cuda.alloc(600 * MIB)
        eventually(lambda: pool.total_bytes() == 0)
        stream = cupy.cuda.Stream()
        stream.begin_capture()
        cupy.cuda.alloc(MIB)
        stream.end_capture()
        ebbtide.trim()
        assert pool.free_bytes() == MIB
    """
    managed(program, pool="none", keep="20ms").passed_quietly()


@pytest.mark.parametrize("end", ["pool.free_all_blocks()", "call('cuGraphExecDestroy', runnable)"])
def test_an_array_that_a_graph_points_into_stays_mapped_after_its_free(managed, end):
    program = f"""
        import cupy, ebbtide
        from ctypes import byref, c_uint64 as word
        pool, data = cupy.get_default_memory_pool(), cupy.cuda.alloc(200 * MIB)
        stream, graph, runnable = word(cupy.cuda.Stream().ptr), word(), word()
        call("cuStreamBeginCapture_v2", stream, 0)
        call("cuMemsetD8Async", word(data.ptr + 100 * MIB), 1, word(4), stream)
        call("cuStreamEndCapture", stream, byref(graph))
        call("cuGraphInstantiateWithFlags", byref(runnable), graph, word(0))
        call("cuGraphDestroy", graph)
        del data
        ebbtide.trim()
        assert pool.used_bytes() == 0 and pool.free_bytes() >= 200 * MIB
        call("cuGraphLaunch", runnable, stream)
        call("cuStreamSynchronize", stream)
        {end}
        ebbtide.trim()
        assert pool.total_bytes() == 0
    """
    managed(program).passed_quietly()
