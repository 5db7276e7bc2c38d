//! Finding the recordings of a run, from the name that was given to `run --record`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ebbtide_ledger::Count;
use ebbtide_ledger::recording::{Error, Header, read_header};

use crate::failure::Failure;
use crate::output::say;
use crate::recording_files::{LaunchRank, PLACEHOLDER_SUFFIX, siblings};

struct Found {
    path: PathBuf,
    header: Header,
    inode: (u64, u64),
    is_placeholder: bool,
}

impl Found {
    fn at(path: &Path) -> Result<Self, Error> {
        let file = open(path)?;
        let metadata = file.metadata()?;
        let mut header = read_header(file)?;
        let is_placeholder = header.run.ends_with(PLACEHOLDER_SUFFIX);
        header.run = header.run.trim_end_matches(PLACEHOLDER_SUFFIX).to_owned();
        Ok(Self {
            path: path.to_owned(),
            header,
            is_placeholder,
            inode: (metadata.dev(), metadata.ino()),
        })
    }
}

/// The files to read, and what was left out. Standard error has been told of the latter.
#[derive(Default)]
pub struct Files {
    pub paths: Vec<PathBuf>,
    /// Sentences on the files that should have had part of a run, and gave none.
    pub gaps: Vec<String>,
    /// Files of a later run than the one that was named.
    pub newer: Vec<PathBuf>,
}

/// Each of `given` and the others of its run, with no recording twice.
pub fn find(given: &[PathBuf]) -> Result<Files, Failure> {
    let (mut inodes, mut headers, mut files) = (HashSet::new(), HashSet::new(), Files::default());
    let mut unused = Vec::new();
    for path in given {
        let run = run_of(path, &mut files)?;
        if run.is_empty() {
            unused.push(format!(
                "{path:?}: its latest run has not used a GPU, so it has recorded nothing"
            ));
        }
        for found in run {
            // A copy has the same header.
            if inodes.insert(found.inode) && headers.insert(found.header) {
                files.paths.push(found.path);
            }
        }
    }
    if files.paths.is_empty() {
        return Err(Failure::bad_input(unused.join("\n")));
    }
    unused.iter().for_each(say);
    files.gaps.extend(unused);
    // One that was named too has been read after all.
    let is_read = |path: &Path| Found::at(path).is_ok_and(|it| inodes.contains(&it.inode));
    files.newer.retain(|path| !is_read(path));
    Ok(files)
}

pub fn open(path: &Path) -> Result<File, Error> {
    // Opening a named pipe would wait for a writer.
    let problem = match fs::metadata(path)? {
        metadata if metadata.is_file() => return Ok(File::open(path)?),
        metadata if metadata.is_dir() => "it is a directory",
        _ => "it is not a regular file, and a recording is read twice",
    };
    Err(io::Error::other(problem).into())
}

pub fn refusal(path: &Path, error: &Error) -> Failure {
    let hint = match error {
        Error::Damaged { offset, .. } if Found::at(path).is_ok() => {
            format!(". What comes before is sound: `head -c {offset}` copies that part")
        }
        Error::Io(error) if error.kind() == io::ErrorKind::NotFound => {
            ". A run writes its recording only once it uses a GPU".into()
        }
        _ => String::new(),
    };
    Failure::bad_input(format!("{path:?}: {error}{hint}"))
}

fn run_of(path: &Path, files: &mut Files) -> Result<Vec<Found>, Failure> {
    let named = Found::at(path);
    match &named {
        Ok(_) | Err(Error::Empty | Error::NoHeader) => {}
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(refusal(path, error)),
    }
    let mut found = readable_siblings(path, &mut files.gaps);
    let named = match named {
        Ok(named) if named.is_placeholder => {
            found.push(named);
            None
        }
        Ok(named) => Some(named),
        Err(error) if found.is_empty() => return Err(refusal(path, &error)),
        Err(_) => None,
    };
    found.sort_by_key(|it| (it.header.began_unix_ns, it.path.clone()));
    // Where only ranks wrote, or nobody, the latest run is the one that is meant.
    let model = named.as_ref().or(found.last());
    let model = model.expect("it is named, or was found").header.clone();
    let runs = launched_with(&model, &found);
    let other_runs = found.extract_if(.., |it| !runs.contains(&it.header.run));
    let is_newer = |it: &Found| it.header.began_unix_ns > model.began_unix_ns;
    let other_runs: Vec<_> = (other_runs.filter(|it| !it.is_placeholder || is_newer(it))).collect();
    let newer = other_runs.iter().filter(|it| is_newer(it));
    files.newer.extend(newer.map(|it| it.path.clone()));
    if let Some(latest) = other_runs.last() {
        let count = Count(other_runs.len() as u64, "recording");
        // Ranks never write to the plain name, so an earlier run's file stays there.
        let hint = match is_newer(latest) {
            true => format!(
                ". {:?} is newer: name the files that you want, or remove the old one",
                latest.path
            ),
            false => String::new(),
        };
        say(format_args!(
            "left out {count} of another run beside {path:?}{hint}"
        ));
    }
    found.retain(|it| !it.is_placeholder);
    found.sort_by_key(|it| it.header.process.rank);
    Ok(named.into_iter().chain(found).collect())
}

/// The name of `model`'s run. If that was a launcher's rank, also that of each other rank's latest
/// run in a launch of that size. `found` must be oldest first.
fn launched_with(model: &Header, found: &[Found]) -> HashSet<String> {
    let Some(LaunchRank { ranks, .. }) = LaunchRank::from_name(&model.run) else {
        return HashSet::from([model.run.clone()]);
    };
    let mut by_rank = HashMap::new();
    for Header { run, .. } in found.iter().map(|it| &it.header).chain([model]) {
        if let Some(place) = LaunchRank::from_name(run).filter(|place| place.ranks == ranks) {
            by_rank.insert(place.rank, run);
        }
    }
    by_rank.into_values().cloned().collect()
}

fn readable_siblings(path: &Path, gaps: &mut Vec<String>) -> Vec<Found> {
    let found = siblings(path).into_iter().filter_map(|path| {
        Found::at(&path)
            .inspect_err(|error| {
                say(format_args!("left out {path:?}: {error}"));
                gaps.push(format!("{path:?}: {error}"));
            })
            .ok()
    });
    found.collect()
}
