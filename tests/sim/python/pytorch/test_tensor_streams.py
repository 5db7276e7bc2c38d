"""A tensor's memory is not used again while a stream may still need it."""

import pytest


def test_another_stream_does_not_get_memory_that_is_still_read(managed):
    managed("""
        own, other = cuda.Stream(), cuda.Stream()
        with cuda.stream(own):
            source, target = filled(4 * MIB, 1), empty(4 * MIB)
        with busy(own):
            with cuda.stream(own):
                target.copy_(source)
            del source
            with cuda.stream(other):
                others = [filled(4 * MIB, 2) for _ in range(4)]
        own.synchronize()
        assert holds(target, 1)
    """).passed_quietly()


@pytest.mark.parametrize("size", ["100_000", "4 * MIB", "64 * MIB"])
def test_a_tensor_that_a_second_stream_reads_is_kept_from_a_third(torch, size):
    """With no `record_stream`, this is right as long as only the tensor's own stream reuses it."""
    torch.same_as_stock(f"""
        own, reader, third = cuda.Stream(), cuda.Stream(), cuda.Stream()
        with cuda.stream(own):
            source, target = filled({size}, 1), empty({size})
        with busy(reader):
            with cuda.stream(reader):
                target.copy_(source)
            del source
            with cuda.stream(third):
                others = [filled({size}, 2) for _ in range(3)]
        own.wait_stream(reader)
        reader.synchronize()
        assert holds(target, 1)
    """)


def test_record_stream_holds_a_block_until_that_stream_is_done(torch):
    torch.same_as_stock("""
        side, source, target = cuda.Stream(), filled(4 * MIB, 1), empty(4 * MIB)
        figures = lambda: [
            cuda.memory_stats()[f"{name}.all.current"]
            for name in ("allocated_bytes", "active_bytes", "requested_bytes", "active")
        ]
        with busy(side):
            with cuda.stream(side):
                target.copy_(source)
            source.record_stream(side)
            del source
            print(figures())
            blocks = [block for each in cuda.memory_snapshot() for block in each["blocks"]]
            print(sorted({block["state"] for block in blocks} - {"inactive"}))
            for _ in range(4):
                filled(4 * MIB, 2)
        side.synchronize()
        empty(1)
        print(holds(target, 1), figures())
    """)


def test_a_use_on_its_own_stream_holds_nothing_back(managed):
    managed("""
        tensor = empty(4 * MIB)
        with busy(cuda.current_stream()):
            tensor.record_stream(cuda.current_stream())
            del tensor
            assert ebbtide.stats().live_bytes == 0
    """).passed_quietly()


def test_a_request_waits_for_a_block_that_another_stream_holds(managed):
    managed("""
        side, tensor = cuda.Stream(), empty(700 * MIB)
        with busy(side) as finish:
            tensor.record_stream(side)
            del tensor
            threading.Timer(0.3, finish).start()
            assert is_pooled(empty(700 * MIB))
        assert cuda.memory_stats()["num_alloc_retries"] == 0
    """).passed_quietly()


@pytest.mark.parametrize("use", ["record_stream", "another stream's own"])
def test_it_waits_longer_than_the_reclaim_sequence_does(torch, use):
    torch.under_run(f"""
        side = cuda.Stream()
        with cuda.stream(None if {use == "record_stream"} else side):
            tensor = empty(700 * MIB)
        with busy(side) as finish:
            tensor.record_stream(side)
            del tensor
            threading.Timer(12, finish).start()
            assert is_pooled(empty(700 * MIB))
    """).passed_quietly()


@pytest.mark.parametrize("sizes_mib", [[700], [100] * 7])
def test_a_full_card_does_not_wait_for_another_that_waits_for_the_thread(torch, sizes_mib):
    program = f"""
        with cuda.stream(cuda.Stream()):
            tensors = [(empty(size * MIB), empty(16 * MIB)) for size in {sizes_mib}]
        kept = [pair[1] for pair in tensors]
        empty(1, card=1)
        with cuda.device(1), busy(cuda.Stream()):
            del tensors
            assert is_pooled(tensor := empty(700 * MIB))
            assert "out of memory" in refusal(700 * MIB)
    """
    torch.under_run(program, cards=2).passed()


def test_a_full_card_waits_for_its_own_work_while_another_is_busy(torch):
    program = """
        with cuda.stream(side := cuda.Stream()):
            source, target = filled(600 * MIB, 1), empty(4 * MIB)
        empty(1, card=1)
        with cuda.device(1), busy(cuda.Stream()), cuda.device(0), busy(side) as finish:
            with cuda.stream(side):
                target.copy_(source[: 4 * MIB])
            del source
            threading.Timer(12, finish).start()
            assert is_pooled(filled(600 * MIB, 2))
        assert holds(target, 1)
    """
    torch.under_run(program, cards=2).passed_quietly()


def test_it_waits_for_another_cards_stream_that_record_stream_has_named(torch):
    program = """
        tensor, side = empty(700 * MIB), cuda.Stream(1)
        empty(1, card=1)
        with cuda.device(1), busy(side) as finish, cuda.device(0):
            tensor.record_stream(side)
            del tensor
            threading.Timer(12, finish).start()
            assert is_pooled(empty(700 * MIB))
    """
    torch.under_run(program, cards=2).passed_quietly()


def test_such_a_block_comes_back_with_no_further_request(managed):
    program = """
        side, tensor = cuda.Stream(), empty(300 * MIB)
        with busy(side):
            tensor.record_stream(side)
            del tensor
            assert lines()[0]["purpose"].startswith("freed, but another stream")
        eventually(lambda: used_bytes() == 0)
    """
    managed(program, keep="20ms").passed_quietly()


def test_a_stream_that_never_ends_holds_up_only_its_own_blocks(managed):
    managed("""
        stuck, side = cuda.Stream(), cuda.Stream()
        with busy(stuck):
            empty(MIB).record_stream(stuck)
            for _ in range(5):
                empty(600 * MIB).record_stream(side)
    """).passed_quietly()


def test_a_tensor_may_outlive_its_external_stream(managed):
    managed("""
        empty(1)
        assert driver().cuStreamCreate(ctypes.byref(handle := ctypes.c_void_p()), 1) == 0
        with cuda.stream(cuda.ExternalStream(handle.value)):
            tensor = filled(100 * MIB, 1)
        assert is_pooled(tensor) and driver().cuStreamDestroy_v2(handle) == 0
        del tensor
        cuda.empty_cache()
        assert used_bytes() == 0
    """).passed_quietly()


def test_threads_on_their_own_streams_keep_their_data(managed):
    program = """
        import random
        shared, failures = cuda.Stream(), []
        def work(value):
            sizes = random.Random(value)
            with cuda.stream(cuda.Stream()):
                for _ in range(40):
                    tensor = filled(sizes.choice([700, 70_000, 3 * MIB]), value)
                    tensor.record_stream(shared)
                    if not holds(tensor.clone(), value):
                        failures.append(value)
        threads = [threading.Thread(target=work, args=(value,)) for value in range(1, 5)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        cuda.empty_cache()
        assert not failures and used_bytes() == cuda.memory_allocated() == 0
        assert cuda.memory_stats()["allocation.all.allocated"] == 320
    """
    managed(program, keep="20ms").passed_quietly()
