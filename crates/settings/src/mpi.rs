//! Telling from the environment that a launcher started this process as one of several ranks.

use std::ffi::OsString;
use std::fmt;

/// The variables in which each launcher gives a process the number of ranks and its own rank.
///
/// Slurm comes last, since `mpirun` starts its daemons through `srun`, and ranks inherit their
/// daemon's variables. `SLURM_NTASKS` is of no use: a batch script or an `salloc` shell has it
/// without having launched anything. Only a job step has `SLURM_STEP_NUM_TASKS`, and it is 1 in the
/// step that holds an interactive shell.
const LAUNCHERS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
];

/// The same for `torchrun`, which is no MPI launcher.
const TORCHRUN: (&str, &str) = ("WORLD_SIZE", "RANK");

/// This process's rank, where an MPI launcher, `srun` or `torchrun` has started several. `torchrun`
/// wins, since the others often start one `torchrun` on each node.
pub fn rank(lookup: impl Fn(&str) -> Option<OsString>) -> Option<u32> {
    rank_of_ranks(lookup).map(|(rank, _)| rank)
}

/// The [`rank`], and how many ranks its launcher has started.
pub fn rank_of_ranks(lookup: impl Fn(&str) -> Option<OsString>) -> Option<(u32, u32)> {
    let number = |name| lookup(name)?.to_str()?.trim().parse::<u32>().ok();
    let mut launchers = [TORCHRUN].into_iter().chain(LAUNCHERS);
    launchers.find_map(|(ranks, rank)| number(rank).zip(number(ranks).filter(|&ranks| ranks > 1)))
}

/// A launch with several ranks. It displays as the one-line notice that nothing is pooled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mpi {
    /// This process's rank, or 0 where the launcher does not say.
    pub rank: u64,
    /// How many ranks there are: at least two.
    pub ranks: u64,
    /// The variable that showed it.
    pub variable: &'static str,
}

impl Mpi {
    pub(crate) fn detect(lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| lookup(name)?.trim().parse::<u64>().ok();
        LAUNCHERS.into_iter().find_map(|(variable, rank)| {
            Some(Self {
                ranks: number(variable).filter(|&ranks| ranks > 1)?,
                rank: number(rank).unwrap_or(0),
                variable,
            })
        })
    }
}

impl fmt::Display for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "under an MPI launcher ({}={}), nothing is pooled or spilled, as pooled memory can \
             slow or break CUDA-aware MPI; use --pool all to pool anyway",
            self.variable, self.ranks
        )
    }
}
