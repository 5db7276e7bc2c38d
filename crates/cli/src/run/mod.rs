//! `ebbtide run`: sets the variables that put a program under the library, and becomes the program.

mod jax;
mod preload;
mod simulate;

use std::ffi::OsString;

use ebbtide_cuda::Driver;
use ebbtide_settings::{
    KEEP_VARIABLE, POOL_VARIABLE, ParseError, PoolMode, Quoted, Settings, parse_duration,
};

use self::simulate::Cards;
use crate::failure::Failure;
use crate::libraries::{self, MANAGER};
use crate::output::say;
use crate::process::{self, Environment};

#[derive(clap::Args)]
#[command(after_help = "EBBTIDE_DISABLE=1 runs the program untouched.")]
pub struct Args {
    /// What the pool serves: stream-ordered allocations, cudaMalloc too, or nothing
    /// [default: auto] [env: EBBTIDE_POOL]
    #[arg(long, value_name = "auto|all|none")]
    pool: Option<PoolMode>,

    /// How long a quiet program keeps its free memory [default: 1s] [env: EBBTIDE_KEEP]
    #[arg(long, value_name = "TIME", value_parser = duration_text, allow_hyphen_values = true)]
    keep: Option<String>,

    /// Use simulated cards of these sizes, which run no kernels [env: EBBTIDE_SIMULATE]
    #[arg(long, value_name = "SIZE[,SIZE]", allow_hyphen_values = true)]
    simulate: Option<Cards>,

    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The library reads the duration for itself, so the text goes on as it was typed.
fn duration_text(text: &str) -> Result<String, ParseError> {
    parse_duration(text).map(|_| text.to_owned())
}

pub fn main(args: Args) -> Result<(), Failure> {
    let environment = managed_environment(&args)?.unwrap_or_else(Environment::inherited);
    let error = process::exec(&args.command, &environment);
    let program = args.command[0].to_string_lossy();
    Err(Failure::cannot_run(Quoted(&program), &error))
}

/// The program's variables, or `None` if it is to run as it is.
fn managed_environment(args: &Args) -> Result<Option<Environment>, Failure> {
    let mut environment = Environment::inherited();
    if let Some(pool) = args.pool {
        environment.set(POOL_VARIABLE, pool.to_string());
    }
    if let Some(keep) = &args.keep {
        environment.set(KEEP_VARIABLE, keep);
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
        None => Cards::from_variable(&environment)?,
    };
    // Loading the driver touches no GPU. Starting it would.
    if cards.is_none()
        && let Err(error) = Driver::load()
    {
        say(format_args!("{error}; running the program as it is"));
        return Ok(None);
    }

    preload::add(&mut environment, &libraries::find(MANAGER)?)?;
    if let Some(cards) = cards {
        simulate::set_up(&mut environment, &cards)?;
    }
    jax::set_up(&mut environment, settings.pool);
    Ok(Some(environment))
}
