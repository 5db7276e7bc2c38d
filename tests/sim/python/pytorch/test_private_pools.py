"""Graphs' pools and `MemPool` stay with PyTorch, work as ever, and are named as what they are."""

import pytest


def test_a_graph_replays_across_trims_and_idle_time(managed):
    program = """
        source, graph = filled(4 * MIB, 1), cuda.CUDAGraph()
        doomed = [empty(MIB), empty(100 * MIB)]
        doomed[1].record_stream(cuda.Stream())
        with cuda.graph(graph):
            doomed.clear()
            time.sleep(0.1)
            result = source.clone()
        assert is_pooled(source) and not is_pooled(result) and is_pooled(empty(1))
        cuda.empty_cache()
        assert used_bytes() < 64 * MIB
        for value in (2, 3):
            source.copy_(torch.full((4 * MIB,), value, dtype=torch.uint8))
            cuda.empty_cache()
            graph.replay()
            assert holds(result, value)
    """
    managed(program, keep="20ms").passed_quietly()


@pytest.mark.parametrize("end", ["del graph", "cuda.empty_cache()", "empty(900 * MIB)"])
def test_an_input_that_is_freed_in_the_capture_stays_mapped(torch, end):
    program = f"""
        data, graph = empty(200 * MIB), cuda.CUDAGraph()
        data[:MIB].copy_(torch.full((MIB,), 6, dtype=torch.uint8))
        with cuda.graph(graph):
            data = data[:MIB].clone()
        assert cuda.memory_allocated() < 2 * MIB
        empty(300 * MIB)
        eventually(lambda: used_bytes() < 300 * MIB)
        graph.replay()
        assert holds(data, 6)
        {end}
        eventually(lambda: used_bytes() < 64 * MIB)
    """
    torch.under_run(program, keep="20ms").passed_quietly()


def test_so_does_one_that_a_thread_frees_which_has_queued_captured_work(torch):
    program = """
        def work():
            with cuda.stream(side):
                source.clone()
                inputs.clear()
        inputs, source, side = [empty(200 * MIB)], empty(MIB), cuda.Stream()
        with cuda.graph(graph := cuda.CUDAGraph(), stream=side, capture_error_mode="relaxed"):
            source.clone()
            on_a_thread(work)
        ebbtide.trim()
        assert used_bytes() >= 200 * MIB
    """
    torch.under_run(program)


def test_another_thread_reuses_what_it_frees_during_a_capture(torch):
    torch.same_as_stock("""
        def work():
            return len([empty(20 * MIB).numel() for _ in range(200)])
        source, graph = empty(MIB), cuda.CUDAGraph()
        with cuda.graph(graph, capture_error_mode="thread_local"):
            source.clone()
            print(on_a_thread(work), used_bytes() < 64 * MIB)
    """)


def test_tensors_are_pooled_once_a_mempool_from_before_install_is_left(torch):
    torch.stock("""
        with cuda.use_mem_pool(pool := cuda.MemPool()):
            inside = empty(10 * MIB)
            ebbtide.install()
            empty(30 * MIB)
        assert is_pooled(empty(30 * MIB))
    """)


def test_tensors_are_pooled_again_after_a_capture_has_failed(torch):
    program = """
        source, graph, side = empty(MIB), cuda.CUDAGraph(), cuda.Stream()
        with cuda.stream(side):
            graph.capture_begin()
            source.clone()
            for step in (side.synchronize, graph.capture_end):
                try: step()
                except RuntimeError: continue
                raise AssertionError(step)
        assert is_pooled(empty(300 * MIB))
        print("ok", flush=True)
        # PyTorch itself does not survive the end of such a graph.
        os._exit(0)
    """
    torch.under_run(program)


def test_a_capture_gets_the_pools_free_memory(managed):
    managed("""
        source, graph, side = empty(MIB), cuda.CUDAGraph(), cuda.Stream()
        empty(700 * MIB)
        with cuda.stream(side):
            graph.capture_begin()
            large, result = empty(700 * MIB), source.clone()
            graph.capture_end()
    """).passed_quietly()


def test_another_librarys_capture_gets_a_native_block(managed):
    managed("""
        side, source = cuda.Stream(), filled(MIB, 1)
        handle, graph = ctypes.c_void_p(side.cuda_stream), ctypes.c_void_p()
        relaxed = 2
        assert driver().cuStreamBeginCapture_v2(handle, relaxed) == 0
        with cuda.stream(side):
            result = source.clone()
        assert driver().cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
        assert not is_pooled(result)
    """).passed_quietly()


def test_a_mempool_goes_on_taking_tensors_after_another_librarys_capture(torch):
    torch.under_run("""
        side, source, pool = cuda.Stream(), empty(MIB), cuda.MemPool()
        handle, graph = ctypes.c_void_p(side.cuda_stream), ctypes.c_void_p()
        with cuda.use_mem_pool(pool):
            assert driver().cuStreamBeginCapture_v2(handle, 2) == 0
            with cuda.stream(side):
                source.clone()
            assert driver().cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
            assert not is_pooled(empty(MIB))
    """).passed_quietly()


def test_compiled_graphs_can_restore_their_pool(torch):
    """These are the calls that `reduce-overhead` makes."""
    torch.same_as_stock("""
        source, graph, C = empty(MIB), cuda.CUDAGraph(), torch._C
        with cuda.graph(graph):
            result = source.clone()
        storage, address = result.untyped_storage()._cdata, result.data_ptr()
        print(list(map(C._has_Standard_Deleter, (storage, source.untyped_storage()._cdata))))
        print(C._cuda_checkPoolLiveAllocations(0, graph.pool(), {address}))
        state = C._cuda_getCheckpointState(0, graph.pool())
        before = cuda.memory_allocated()
        C._free_And_Remove_DeleterFn(storage)
        print(before - cuda.memory_allocated())
        restored = C._construct_storage_from_data_pointer(address, result.device, MIB)
        C._cuda_setCheckpointPoolState(0, state, [], [restored._cdata])
        print(before - cuda.memory_allocated(), C._has_Standard_Deleter(restored._cdata))
        del restored
        print(before - cuda.memory_allocated())
    """)


@pytest.mark.parametrize("pool", ["auto", "all"])
def test_a_segment_that_is_pooled_outlives_its_first_tensor(torch, pool):
    program = """
        word = ctypes.c_uint64
        @ctypes.CFUNCTYPE(word, word, ctypes.c_int, word)
        def allocate(size, card, stream):
            driver().cuMemAllocAsync(ctypes.byref(address := word()), word(size), word(stream))
            return address.value
        @ctypes.CFUNCTYPE(None, word, word, ctypes.c_int, word)
        def free(address, size, card, stream):
            driver().cuMemFreeAsync(word(address), word(stream))
        functions = [ctypes.cast(each, ctypes.c_void_p).value for each in (allocate, free)]
        custom = torch._C._cuda_customAllocator(*functions)

        pools = [cuda.MemPool(), cuda.MemPool(custom)]
        for pool in pools:
            with cuda.use_mem_pool(pool):
                first, second = empty(1024), filled(1024, 1)
            del first
            others = [filled(2 * MIB, 2) for _ in range(3)]
            assert holds(second, 1) and cuda.memory_allocated() == 6 * MIB + 1024
            del second, others
        print("ok", flush=True)
        # The callbacks must outlive the pools.
        os._exit(0)
    """
    torch.under_run(program, pool=pool).passed_quietly()


PRIVATE = """
        def private():
            (card,) = ebbtide.why()["cards"]
            assert card["cached_bytes"] < 32 * MIB
            return [line for line in card["sites"] if line["purpose"] in ("graph pool", "MemPool")]
"""


def test_a_graphs_pool_is_named_until_it_goes(managed):
    managed(f"""{PRIVATE}
        source, graph = empty(MIB), cuda.CUDAGraph()
        with cuda.graph(graph, pool=cuda.graph_pool_handle()):
            torch.empty(75 * MIB, device="cuda"); here = sys._getframe().f_lineno
            source.clone()
        ebbtide.trim()
        line = private()[0]
        assert (line["purpose"], line["live_bytes"]) == ("graph pool", 300 * MIB), line
        assert line["place"]["line"] == here
        assert "torch.compiler.reset()" in line["kept_by"][0]["text"]
        del graph
        assert ebbtide.why()["cards"][0]["cached_bytes"] >= 300 * MIB
        assert ebbtide.trim() >= 300 * MIB
        assert not private(), private()
    """).passed_quietly()


def test_a_mempool_is_named_and_keeps_its_live_tensors_apart(managed):
    managed(f"""{PRIVATE}
        pool = cuda.MemPool()
        with cuda.use_mem_pool(pool):
            empty(300 * MIB)
            inside = empty(100 * MIB)
        assert not is_pooled(inside) and is_pooled(empty(1))
        assert [(it["purpose"], it["live_bytes"]) for it in private()] == [("MemPool", 200 * MIB)]
        assert lines()[1]["kept_by"][0]["text"] == "global `inside`"
    """).passed_quietly()


def test_a_graphs_pool_from_before_install_is_named(torch):
    torch.stock(f"""{PRIVATE}
        source, graph = empty(MIB), cuda.CUDAGraph()
        with cuda.graph(graph):
            empty(300 * MIB)
            source.clone()
        ebbtide.install()
        assert private()[0]["purpose"] == "graph pool" and private()[0]["live_bytes"] >= 300 * MIB
    """)
