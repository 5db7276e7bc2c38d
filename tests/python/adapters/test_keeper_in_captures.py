"""Any Python code could invalidate a capture, so the library's thread runs none during one."""


def test_the_keeper_is_not_called_until_the_capture_ends(python):
    python.under_run(
        """
        import ctypes, time
        import ebbtide
        from ebbtide import _native

        use_card(0)
        ebbtide.stats()
        calls = []
        _native.set_keeper(calls.append)
        eventually(lambda: calls)

        stream = ctypes.c_uint64(ask("cuStreamCreate", 1))
        call("cuStreamBeginCapture_v2", stream, 0)
        # Taking the keeper away waits for a call that began before the capture.
        _native.set_keeper(None)
        calls.clear()
        _native.set_keeper(calls.append)
        time.sleep(0.3)
        assert calls == []

        call("cuStreamEndCapture", stream, ctypes.pointer(ctypes.c_uint64()))
        eventually(lambda: calls)
        _native.set_keeper(None)
        """,
        keep="50ms",
    )
