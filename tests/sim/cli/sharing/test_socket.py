"""The control socket's life, and what a program survives on it."""

import contextlib
import os
import pwd
import random
import stat
import sys

import pytest

from support import EBBTIDE
from support.control import connect, reply_to
from support.processes import CONTROL_VARIABLE, eventually, run

OFFER = b'{"version":1,"ask":"offer","uuid":""}\n'
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def assert_unharmed(house, tenant):
    tenant.caching(100)
    assert house.json("trim", tenant.pid)["released_bytes"] >= 100 << 20
    tenant.end()
    assert tenant.log.read_text() == ""


def test_it_is_private_comes_with_the_context_and_goes_at_exit(house):
    tenant = house.newcomer(house.run(limit="1GiB"))
    assert tenant("fork_child") and tenant.threads() == 1 and not house.directory.exists()
    tenant("enter", 0)
    (path,) = house.sockets()
    assert stat.S_IMODE(house.directory.stat().st_mode) == 0o700 and stat.S_ISSOCK(path.stat()[0])
    tenant.end()
    assert house.sockets() == []


def test_a_fork_closes_it_and_does_not_remove_it(house):
    tenant = house.tenant(house.run(limit="1GiB"))
    with connect(house.sockets()[0]):
        kept = tenant.descriptors(tenant.fork()).values()
    assert not [link for link in kept if link.startswith("socket:") or "limits-" in link]
    tenant("fork_child")
    assert len(house.sockets()) == 1
    assert_unharmed(house, tenant)


def test_a_killed_process_s_socket_is_removed_by_the_next(house):
    house.tenant().kill()
    tenant = house.tenant()
    (path,) = house.sockets()
    assert path.name.endswith(f"-{tenant.pid}.sock")


def test_stale_sockets_are_not_taken_for_processes_and_other_files_stay(house):
    house.tenant().end()
    namespace = os.stat("/proc/self/ns/pid").st_ino
    # A pid that is in use again, and a process of a container that has ended.
    reused, foreign = f"{namespace}-{os.getpid()}.sock", "1-1.sock"
    for name in (reused, foreign):
        os.mknod(house.directory / name, stat.S_IFSOCK | 0o600)
    (house.directory / "notes.sock").touch()
    assert house.json("trim")["processes"] == []
    assert {path.name for path in house.sockets()} == {reused, "notes.sock"}


def test_a_path_too_long_for_an_address_works(house):
    house.directory = house.env[CONTROL_VARIABLE] = house.folder / ("long" * 50)
    assert_unharmed(house, house.tenant())


def test_a_directory_that_others_can_open_is_refused_and_the_program_runs(house):
    house.directory.mkdir()
    house.directory.chmod(0o755)
    tenant = house.tenant().caching(100)
    assert house.sockets() == [] and "not private" in tenant.log.read_text()


def test_it_comes_back_after_a_cleaner_has_removed_it(house):
    tenant = house.tenant()
    house.sockets()[0].unlink()
    house.directory.rmdir()
    eventually(lambda: house.ebbtide("trim", tenant.pid).status == 0)
    assert_unharmed(house, tenant)


def test_a_descriptor_that_the_program_has_taken_over_is_left_to_it(house):
    tenant = house.tenant(house.run(limit="1GiB"))
    links = tenant.descriptors().items()
    ours = [fd for fd, link in links if link.startswith("socket:") or "limits-" in link]
    assert len(ours) == 2 and not any(tenant("reuse_descriptor", fd) for fd in ours)
    eventually(lambda: house.ebbtide("trim", tenant.pid).status == 0)
    for pid in (tenant.pid, tenant.fork()):
        assert {tenant.descriptors(pid)[fd] for fd in ours} == {str(tenant.log)}
    assert_unharmed(house, tenant)


def test_garbage_and_oversized_requests_are_refused_in_words(house):
    tenant = house.tenant()
    (path,) = house.sockets()
    for message, reason in [
        (b"\n", "malformed"),
        (b"\xff\x00GET / HTTP/1.1\n", "malformed"),
        (b"[" * 4000 + b"\n", "malformed"),
        (b"x" * 5000, "malformed"),
        (b'{"version":2,"ask":"offer","uuid":""}\n', "unknown"),
        (b'{"version":1,"ask":"dance"}\n', "unknown"),
        (b'{"version":1,"ask":"trim","caches":true,"patience_ms":-1}\n', "unknown"),
    ]:
        assert reply_to(path, message)["refusal"]["reason"] == reason, message
    noise = [random.Random(seed).randbytes(200) + b"\n" for seed in range(50)]
    for message in [b" " * (8 << 20), *noise]:
        assert "answer" not in (reply_to(path, message) or {})
    assert "answer" in reply_to(path, OFFER.replace(b"}", b',"later":[1]}'))
    assert_unharmed(house, tenant)


def test_stalled_and_vanishing_callers_cost_it_little_and_hold_up_no_one(house):
    tenant = house.tenant()
    (path,), descriptors = house.sockets(), len(tenant.descriptors())
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(path)) for _ in range(200)]
        stalled[-1].sendall(OFFER[:10])
        for _ in range(200):
            with connect(path) as caller:
                caller.sendall(OFFER)
        eventually(lambda: "answer" in reply_to(path, OFFER))
        assert len(tenant.descriptors()) < descriptors + 50
        assert stalled[0].recv(1) == stalled[-1].recv(1) == b""
        eventually(lambda: len(tenant.descriptors()) == descriptors)
    assert_unharmed(house, tenant)


AS_NOBODY = f"""
import os, socket, subprocess, sys
def become_nobody(): os.seteuid({pwd.getpwnam("nobody").pw_uid})
end = socket.socket(socket.AF_UNIX)
"""


@needs_root
def test_another_user_who_reaches_the_socket_gets_no_answer(house):
    tenant = house.tenant()
    (path,) = house.sockets()
    path.chmod(0o666)
    program = f"""{AS_NOBODY}
place = os.open(sys.argv[1], os.O_PATH)
become_nobody()
end.connect(f"/proc/self/fd/{{place}}")
try:
    end.send({OFFER!r})
    print(len(end.recv(100)))
except ConnectionError:
    print(0)
"""
    assert run([sys.executable, "-c", program, path]).stdout == "0\n"
    assert_unharmed(house, tenant)


@needs_root
def test_a_socket_at_which_another_user_listens_is_sent_nothing(house):
    house.tenant().end()
    program = f"""{AS_NOBODY}
os.chdir(os.environ["_EBBTIDE_CONTROL_DIR"])
end.bind(f"{{os.stat('/proc/self/ns/pid').st_ino}}-{{os.getpid()}}.sock")
become_nobody()
end.listen()
os.seteuid(0)
print(subprocess.run([sys.argv[1], "trim", str(os.getpid())]).returncode, end.accept()[0].recv(9))
"""
    assert run([sys.executable, "-c", program, EBBTIDE], house.env).stdout == "2 b''\n"
