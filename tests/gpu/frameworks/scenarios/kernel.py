"""A real ipykernel, driven as a notebook drives it."""

import ast
import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager


class Kernel:
    def __init__(self):
        folder = tempfile.mkdtemp()
        manager = KernelManager(
            transport="ipc",
            ip=f"{folder}/socket",
            connection_file=f"{folder}/connection.json",
            # With no installed kernel to find, it starts this interpreter's.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        )
        # What native code and the fault handler write then goes straight to the log.
        manager.start_kernel(extra_arguments=["--IPKernelApp.capture_fd_output=False"])
        self.manager, self.pid, self.client = manager, manager.provisioner.pid, manager.client()
        atexit.register(self._stop)
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)

    def _stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def _describe_threads(self):
        """A hang may be in native code, of which Python's own stacks show nothing."""
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                status, call = ((task / name).read_text().split() for name in ("stat", "syscall"))
                print(*status[:3], *call[:3], file=sys.stderr)
        if shutil.which("eu-stack"):
            subprocess.run(["timeout", "5", "eu-stack", "-m", "-p", str(self.pid)], check=False)

    def _execute(self, cell, timeout_s, **options):
        print(f"In: {cell}", file=sys.stderr)
        try:
            return self.client.execute_interactive(
                cell, timeout=timeout_s, allow_stdin=False, **options
            )["content"]
        except TimeoutError:
            self._describe_threads()
            # The kernel prints its stacks as it aborts, and the remaining cases get a new one.
            os.kill(self.pid, signal.SIGABRT)
            time.sleep(1)
            raise SystemExit(f"the cell did not end within {timeout_s} s") from None

    def show(self, cell, timeout_s=12):
        """What a notebook shows below a cell, which may fail."""
        shown = {"error": None, "stdout": "", "stderr": "", "data": {}}

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                shown[content["name"]] += content["text"]
            elif kind == "error":
                shown["error"] = content["ename"]
            elif kind == "execute_result":
                shown["data"], shown["number"] = content["data"], content["execution_count"]

        self._execute(cell, timeout_s, stop_on_error=False, output_hook=note)
        text = shown["data"].get("text/plain", "")
        print(shown["error"] or text, shown["stdout"], shown["stderr"], sep="\n", file=sys.stderr)
        return shown

    def run(self, cell, result="None", timeout_s=12):
        """Runs a cell to its end. `result` is evaluated apart, so no output history keeps it."""
        reply = self._execute(cell, timeout_s, user_expressions={"result": result})
        answer = reply["user_expressions"]["result"] if reply["status"] == "ok" else reply
        if answer["status"] != "ok":
            raise RuntimeError(
                f"{answer.get('ename')}: {answer.get('evalue')}\nin the cell: {cell}"
            )
        return ast.literal_eval(answer["data"]["text/plain"])
