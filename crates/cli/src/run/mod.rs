//! `ebbtide run`: sets the variables that put a program under the library, and becomes the program.

mod jax;
mod preload;
mod python;
mod record;
mod simulate;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::SystemTime;

use ebbtide_cuda::Driver;
use ebbtide_settings::{
    KEEP_VARIABLE, LIMIT_VARIABLE, POOL_VARIABLE, ParseError, PoolMode, SHARED_LIMITS_VARIABLE,
    SPILL_VARIABLE, Settings, Size, parse_duration,
};

use self::simulate::SimulatedCards;
use crate::failure::Failure;
use crate::installation::{self, MANAGER};
use crate::output::say;
use crate::process::{self, Environment};

#[derive(clap::Args)]
#[command(after_help = "EBBTIDE_DISABLE=1 runs the program untouched.")]
pub struct Args {
    /// The most that the program's processes together may have of each card, contexts included,
    /// like 8GiB or 50% [env: EBBTIDE_LIMIT]
    #[arg(long, value_name = "SIZE", value_parser = size_text, allow_hyphen_values = true)]
    limit: Option<String>,

    /// Past the card or the limit, keep up to this much of the coldest data in host memory
    /// [env: EBBTIDE_SPILL]
    #[arg(long, value_name = "SIZE", value_parser = size_text, allow_hyphen_values = true)]
    spill: Option<String>,

    /// What the pool serves: frameworks and cudaMallocAsync, cudaMalloc too, or nothing
    /// [default: auto, or all with --spill] [env: EBBTIDE_POOL]
    #[arg(long, value_name = "auto|all|none")]
    pool: Option<PoolMode>,

    /// How long an idle program keeps its free memory [default: 1s] [env: EBBTIDE_KEEP]
    #[arg(long, value_name = "TIME", value_parser = duration_text, allow_hyphen_values = true)]
    keep: Option<String>,

    /// Record every allocation to this file, for `ebbtide report` [env: EBBTIDE_RECORD]
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,

    /// Use simulated cards of these sizes, which run no kernels [env: EBBTIDE_SIMULATE]
    #[arg(long, value_name = "SIZE[,SIZE]", allow_hyphen_values = true)]
    simulate: Option<SimulatedCards>,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Checks a duration, and keeps its text for the library to parse.
fn duration_text(text: &str) -> Result<String, ParseError> {
    parse_duration(text).map(|_| text.to_owned())
}

/// Checks a size, and keeps its text, since a percentage depends on the card.
fn size_text(text: &str) -> Result<String, ParseError> {
    text.parse::<Size>().map(|_| text.to_owned())
}

pub fn main(args: Args) -> Result<(), Failure> {
    let environment = managed_environment(&args)?.unwrap_or_else(Environment::inherited);
    let error = process::exec(&args.command, &environment);
    Err(Failure::cannot_run(&args.command[0], &error))
}

/// The program's variables, or `None` if it is to run as it is.
fn managed_environment(args: &Args) -> Result<Option<Environment>, Failure> {
    let mut environment = Environment::inherited();
    if let Some(pool) = args.pool {
        environment.set(POOL_VARIABLE, pool.to_string());
    }
    for (variable, text) in [
        (KEEP_VARIABLE, &args.keep),
        (LIMIT_VARIABLE, &args.limit),
        (SPILL_VARIABLE, &args.spill),
    ] {
        if let Some(text) = text {
            environment.set(variable, text);
        }
    }
    let (settings, errors) = Settings::from_lookup(|name| environment.get(name).map(Into::into));
    if settings.disabled {
        return Ok(None);
    }
    if let Some(error) = errors.first() {
        return Err(Failure::bad_input(error));
    }
    let cards = match &args.simulate {
        Some(cards) => Some(cards.clone()),
        None => SimulatedCards::from_variable(&environment)?,
    };
    // After the other checks, since it replaces an earlier recording.
    if let Some(path) = args.record.as_ref().or(settings.record.as_ref()) {
        let program = &args.command[0];
        process::check_runnable(program).map_err(|error| Failure::cannot_run(program, &error))?;
        record::set_up(&mut environment, path)?;
    }
    // Loading the driver touches no GPU. Starting it would.
    if cards.is_none()
        && let Err(error) = Driver::load()
    {
        say(format_args!("{error}; running the program as it is"));
        return Ok(None);
    }

    preload::add(&mut environment, &installation::find(MANAGER)?)?;
    preload::allow_under_asan(&mut environment);
    if let Some(cards) = cards {
        simulate::set_up(&mut environment, &cards)?;
    }
    if let Some(package) = installation::package_beside(&installation::executable()?) {
        python::set_up(&mut environment, &package);
    }
    // The library explains the rule for MPI launchers itself.
    if settings.spill.is_some() && settings.pool == PoolMode::None && settings.mpi.is_none() {
        say("nothing will spill: only pooled blocks can, and the pool mode is none");
    }
    share_limit(&mut environment, &settings, args.limit.is_some());
    jax::set_up(&mut environment, settings.pool);
    Ok(Some(environment))
}

/// Adds this run's limit to those of the runs around it, which go on binding. A variable that it
/// has merely inherited from one of those is no new limit.
///
/// A run's processes know the limit by a name that they inherit. Nothing is opened here, so it
/// reaches a child whose descriptors were closed, and one that outlives the program.
fn share_limit(environment: &mut Environment, settings: &Settings, given_as_option: bool) {
    let outer = settings.shared_limits.last().map(|limit| limit.size);
    let is_new = settings.limit.is_some() && (given_as_option || settings.limit != outer);
    let Some(size) = environment.get(LIMIT_VARIABLE).filter(|_| is_new) else {
        return;
    };
    let mut list = OsString::new();
    if outer.is_some() {
        list.extend(environment.get(SHARED_LIMITS_VARIABLE));
        list.push(",");
    }
    list.push(unique_name() + "=");
    list.push(size);
    environment.set(SHARED_LIMITS_VARIABLE, list);
}

/// A name that no other run has, here or on a machine that shares its files.
fn unique_name() -> String {
    let random = RandomState::new().hash_one(SystemTime::now());
    format!("{}-{random:016x}", std::process::id())
}
