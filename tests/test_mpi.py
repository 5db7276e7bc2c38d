"""With several ranks `--pool auto` means `none`, and rank 0 says so."""

import os
import re
import shutil

import pytest

from support.processes import Outcome, run

LOOPBACK_ONLY = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self",
    # Open MPI 5 has another runtime, with its own names.
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
ERRORS_BY_RANK = ["sh", "-c", 'exec "$@" 2>"$0/$OMPI_COMM_WORLD_RANK"']


@pytest.fixture(scope="module")
def open_mpi():
    if not shutil.which("mpirun") or not re.search("Open ?(MPI|RTE)", run(["mpirun", "-V"]).stdout):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no Open MPI mpirun")


@pytest.fixture(params=["mpirun_first", "ebbtide_first"])
def launch(request, open_mpi, simulated, tmp_path):
    """Gives the job's standard output, and each rank's messages."""

    def launch(ranks, *command, pool=None):
        mpirun = ["mpirun", "-n", ranks, "--host", f"localhost:{ranks}", "--bind-to", "none"]
        ebbtide = simulated.launcher(pool=pool)
        launchers = mpirun + ebbtide if request.param == "mpirun_first" else ebbtide + mpirun
        job = run([*launchers, *ERRORS_BY_RANK, tmp_path, *command], LOOPBACK_ONLY | AS_ROOT)
        said = [Outcome(0, "", path.read_text()).messages for path in sorted(tmp_path.iterdir())]
        assert job.status == 0, (job.stderr, said)
        assert not [line for line in job.messages if line.startswith("ebbtide")]
        return job.stdout, said

    return launch


def test_two_ranks_pool_nothing_and_rank_0_says_so_at_first_cuda_use(launch, programs):
    stdout, (first, second) = launch(2, programs.build("who_serves"), "report", "announce")
    assert stdout.count("stream-ordered: counted, plain: counted") == 2
    assert second == ["no CUDA call yet"]
    announcement, notice = first
    assert announcement == "no CUDA call yet"
    assert "MPI" in notice and "--pool all" in notice


def test_ranks_that_use_no_cuda_say_nothing(launch):
    assert launch(2, "echo", "hello") == ("hello\nhello\n", [[], []])


def test_one_rank_still_pools(launch, programs):
    stdout, said = launch(1, programs.build("who_serves"), "report")
    assert "stream-ordered: pool, plain: counted" in stdout
    assert said == [[]]


def test_two_ranks_pool_when_told_to(launch, programs):
    stdout, said = launch(2, programs.build("who_serves"), "report", pool="all")
    assert stdout.count("stream-ordered: pool, plain: pool") == 2
    assert said == [[], []]
