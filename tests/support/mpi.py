"""Open MPI's launcher, kept to this machine."""

import re

from support.needs import lacks_a_tool, need_tool
from support.processes import run

LOOPBACK_ONLY = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self",
    # Open MPI 5 has another runtime, with its own names.
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def need_open_mpi():
    need_tool("mpirun")
    if not re.search("Open ?(MPI|RTE)", run(["mpirun", "-V"]).stdout):
        lacks_a_tool("mpirun is not Open MPI's")
