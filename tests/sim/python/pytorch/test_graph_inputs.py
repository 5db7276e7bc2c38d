"""A tensor that a graph points into stays mapped after its free, as in PyTorch's own cache."""

import pytest

# Each reader adds 1 to the first four bytes of `data`, and puts them in `result`.
KIT = """
        from ctypes import byref, c_uint64 as word

        def call(name, *arguments):
            words = (word(it) if isinstance(it, int) else it for it in arguments)
            assert getattr(driver(), name)(*words) == 0, name

        def ask(name, *arguments):
            call(name, byref(answer := word()), *arguments)
            return answer.value

        def launch(kernel, arguments, extra=None):
            stream = cuda.current_stream().cuda_stream
            call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, extra)

        def packed():
            return (word * 4)(result.data_ptr(), data.data_ptr() + 100 * MIB, 1, 0x01010101)

        def one_by_one(kernel=None):
            start = ctypes.addressof(values := packed())
            launch(kernel or add, (word * 4)(*range(start, start + 32, 8)))

        def of_a_library():
            one_by_one(ask("cuLibraryGetKernel", ask("cuLibraryLoadData", *[0] * 7), b"add"))

        def in_a_structure():
            kernel = ask("cuModuleGetFunction", module, b"add_packed")
            launch(kernel, (word * 1)(ctypes.addressof(values := packed())))

        def in_a_buffer():
            values, size = packed(), word(28)
            launch(add, None, (word * 5)(1, ctypes.addressof(values), 2, ctypes.addressof(size), 0))

        def capture(work):
            graph = ctypes.c_uint64()
            with cuda.stream(side):
                call("cuStreamBeginCapture_v2", side.cuda_stream, 0)
                work()
                call("cuStreamEndCapture", side.cuda_stream, byref(graph))
            return graph.value

        def dropped():
            # Once the bystander has gone, so would the input have.
            globals().pop("data", None), empty(300 * MIB)
            eventually(lambda: used_bytes() < 300 * MIB)
            return used_bytes() < 64 * MIB

        def replay(executable):
            call("cuGraphLaunch", executable, 0)
            cuda.synchronize()

        data, result, side = empty(200 * MIB), filled(4, 0), cuda.Stream()
        data[100 * MIB :][:4].copy_(torch.full((4,), 6, dtype=torch.uint8))
        module = ask("cuModuleLoadData", b"")
        add = ask("cuModuleGetFunction", module, b"add")
"""


def passes(start, program):
    start(KIT + program, keep="20ms").passed_quietly()


@pytest.mark.parametrize("end", ["del graph", "cuda.empty_cache()", "empty(900 * MIB)"])
def test_an_input_that_is_freed_after_the_capture_stays_mapped(managed, end):
    program = f"""
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            copy = data[100 * MIB :][:4].clone()
        assert not dropped()
        assert cuda.memory_allocated() < 2 * MIB and cuda.memory_reserved() >= 200 * MIB
        figures = ebbtide.stats()
        assert figures.live_bytes < 4 * MIB and figures.pending_bytes >= 200 * MIB, figures
        refusal(GIB - MIB), ebbtide.trim()
        graph.replay()
        assert holds(copy, 6)
        {end}
        eventually(lambda: used_bytes() < 64 * MIB)
    """
    passes(managed, program)


@pytest.mark.parametrize("reader", ["one_by_one", "of_a_library", "in_a_structure", "in_a_buffer"])
def test_so_does_one_among_a_kernels_arguments(torch, reader):
    program = f"""
        executable = ask("cuGraphInstantiateWithFlags", capture({reader}), 0)
        assert not dropped()
        replay(executable)
        assert holds(result, 7)
    """
    passes(torch.under_run, program)


def test_so_do_the_target_of_a_memset_and_a_tensor_that_other_streams_have_used(torch):
    program = """
        data.record_stream(side)
        graph = capture(lambda: call("cuMemsetD8Async", data.data_ptr(), 1, 4, side.cuda_stream))
        assert not dropped()
        replay(ask("cuGraphInstantiateWithFlags", graph, 0))
    """
    passes(torch.under_run, program)


TABLES = """
        def table_of(tensor):
            return torch.tensor([0, tensor.data_ptr() + 8]).view(torch.uint8)

        def on_the_card(tensor):
            return empty(16).copy_(table_of(tensor))

        def graph_that_copies(table):
            arguments = result.data_ptr(), table.data_ptr(), 4, side.cuda_stream
            return capture(lambda: call("cuMemcpyAsync", *arguments))

        def executable_of(graph):
            executable = ask("cuGraphInstantiateWithFlags", graph, 0)
            call("cuGraphDestroy", graph)
            return executable

        def update(executable, graph):
            call("cuGraphExecUpdate_v2", executable, graph, (word * 3)())
            call("cuGraphDestroy", graph)

        def is_kept_by(executable):
            middle = data.data_ptr() + 100 * MIB
            assert not dropped()
            call("cuMemcpyAsync", result.data_ptr(), middle, 4, 0)
            assert holds(result, 6)
            call("cuGraphExecDestroy", executable)
            eventually(dropped)
"""


@pytest.mark.parametrize(
    "table",
    ["on_the_card(data)", "on_the_card(inner := on_the_card(data))", "table_of(data).pin_memory()"],
)
def test_so_does_one_that_a_table_of_pointers_leads_to(torch, table):
    program = f"""
        is_kept_by(executable_of(graph_that_copies(table := {table})))
    """
    passes(torch.under_run, TABLES + program)


def test_a_table_is_read_during_another_capture_too(torch):
    program = """
        graph, made = graph_that_copies(table := on_the_card(data)), []
        call("cuGraphDestroy", capture(lambda: made.append(executable_of(graph))))
        is_kept_by(*made)
    """
    passes(torch.under_run, TABLES + program)


def test_an_update_reads_only_the_tables_that_are_new(torch):
    program = """
        def downloads_in_an_update(table):
            before = calls(b"cuMemcpyDtoHAsync")
            update(executable, graph_that_copies(table))
            return calls(b"cuMemcpyDtoHAsync") - before

        calls, first, second = driver().ebbtide_sim_calls, on_the_card(result), on_the_card(data)
        executable = executable_of(graph_that_copies(first))
        assert list(map(downloads_in_an_update, [first, second, first, second])) == [0, 1, 0, 0]
        is_kept_by(executable)
    """
    passes(torch.under_run, TABLES + program)


def test_a_table_is_new_though_another_had_its_address(torch):
    program = """
        executable = executable_of(graph_that_copies(table := on_the_card(result)))
        update(executable, capture(lambda: None))
        address, table = table.data_ptr(), None
        table = on_the_card(data)
        assert table.data_ptr() == address
        update(executable, graph_that_copies(table))
        is_kept_by(executable)
    """
    passes(torch.under_run, TABLES + program)


def test_a_table_that_could_not_be_read_is_tried_again(torch):
    program = """
        table = on_the_card(data)
        driver().ebbtide_sim_fail(b"cuMemcpyDtoHAsync", word(1), 2)
        executable = executable_of(graph_that_copies(table))
        update(executable, graph_that_copies(table))
        is_kept_by(executable)
    """
    passes(torch.under_run, TABLES + program)


def test_a_table_is_read_when_an_executables_node_is_pointed_at_it(torch):
    program = """
        start = ctypes.addressof(values := (word * 4)(result.data_ptr(), result.data_ptr(), 1, 0))
        arguments, ones = (word * 4)(*range(start, start + 32, 8)), 1 << 32 | 1
        graph, table = capture(lambda: launch(add, arguments)), on_the_card(data)
        call("cuGraphGetNodes", graph, byref(node := word()), byref(word(1)))
        executable, values[1] = executable_of(graph), table.data_ptr()
        parameters = (word * 9)(add, ones, ones, ones, 0, ctypes.addressof(arguments))
        call("cuGraphExecKernelNodeSetParams_v2", executable, node.value, parameters)
        is_kept_by(executable)
    """
    passes(torch.under_run, TABLES + program)


@pytest.mark.parametrize("where", ["in_the_graph", "in_the_executable"])
def test_so_does_one_that_a_captured_node_has_been_pointed_at(torch, where):
    program = f"""
        def in_the_graph():
            call("cuGraphKernelNodeSetParams_v2", node.value, parameters)
            return ask("cuGraphInstantiateWithFlags", graph, 0)

        def in_the_executable():
            executable = ask("cuGraphInstantiateWithFlags", graph, 0)
            call("cuGraphExecKernelNodeSetParams_v2", executable, node.value, parameters)
            return executable

        wanted, data = data, empty(101 * MIB)
        graph, unrelated = capture(one_by_one), ask("cuGraphCreate", 0)
        call("cuGraphGetNodes", graph, byref(node := word()), byref(word(1)))
        data, wanted = wanted, None
        start = ctypes.addressof(values := packed())
        arguments, ones = (word * 4)(*range(start, start + 32, 8)), 1 << 32 | 1
        parameters = (word * 9)(add, ones, ones, ones, 0, ctypes.addressof(arguments))
        executable = {where}()
        data = None
        ebbtide.trim()
        replay(executable)
        assert holds(result, 7)
        call("cuGraphExecDestroy", executable), call("cuGraphDestroy", graph)
        eventually(dropped)
    """
    passes(torch.under_run, program)


def test_it_goes_with_the_last_graph_that_points_into_it(torch):
    program = """
        first, second, unrelated = capture(one_by_one), capture(one_by_one), capture(lambda: None)
        clone, parent = ask("cuGraphClone", first), ask("cuGraphCreate", 0)
        call("cuGraphDestroy", first)
        ask("cuGraphAddChildGraphNode", parent, 0, 0, clone)
        call("cuGraphDestroy", clone)
        executable = ask("cuGraphInstantiateWithFlags", unrelated, 0)
        call("cuGraphExecUpdate_v2", executable, parent, (word * 3)())
        call("cuGraphDestroy", parent)
        assert not dropped()
        call("cuGraphDestroy", second)
        assert not dropped()
        replay(executable)
        assert holds(result, 7)
        call("cuGraphExecUpdate_v2", executable, unrelated, (word * 3)())
        eventually(dropped)
    """
    passes(torch.under_run, program)


def test_a_graph_that_has_gone_or_failed_keeps_nothing(torch):
    program = """
        call("cuGraphDestroy", capture(one_by_one))
        with cuda.stream(side):
            call("cuStreamBeginCapture_v2", side.cuda_stream, 0)
            one_by_one()
            del data
            assert driver().cuStreamSynchronize(word(side.cuda_stream)) != 0
            assert driver().cuStreamEndCapture(word(side.cuda_stream), byref(word())) != 0
        eventually(dropped)
    """
    passes(torch.under_run, program)


@pytest.mark.parametrize("order", ["spills(), drop()", "drop(), spills()"])
def test_it_keeps_its_bytes_on_the_host_too(torch, order):
    program = f"""
        def spills():
            empty(900 * MIB)
            assert ebbtide.stats().moved_out_bytes >= 100 * MIB

        def drop():
            del globals()["data"]
            ebbtide.trim()

        executable = ask("cuGraphInstantiateWithFlags", capture(one_by_one), 0)
        {order}, ebbtide.trim()
        replay(executable)
        assert holds(result, 7)
    """
    torch.under_run(KIT + program, spill="1GiB")


def test_compaction_leaves_it_alone_until_nothing_else_would_do(torch):
    program = """
        executable = ask("cuGraphInstantiateWithFlags", capture(one_by_one), 0)
        # This leaves large pages, which the crowd then shares.
        empty(720 * MIB)
        crowd = [empty(6 * MIB) for _ in range(120)]
        del data, crowd[::2]
        empty(400 * MIB)
        assert ebbtide.stats().compacted_bytes > 0
        replay(executable)
        assert holds(result, 7)
        empty(620 * MIB)
    """
    torch.under_run(KIT + program)
