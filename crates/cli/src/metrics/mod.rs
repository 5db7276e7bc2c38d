//! `ebbtide metrics`: the figures of `ps` in Prometheus's text format.
//!
//! Each text is made from one snapshot and nothing else, so a process that has ended leaves no series.

mod exposition;
mod series;
mod server;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::failure::Failure;
use crate::machine::{Observer, Snapshot};
use crate::output;

/// Longer than that of `ps`: a busy process that answers late would leave a gap in its graphs.
const ACCOUNT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Serve /metrics over HTTP, at a port of 127.0.0.1 like 9464, or at an address like 0.0.0.0:9464
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':'));
    let on_loopback = |port: u16| (Ipv4Addr::LOCALHOST, port).into();
    (port.unwrap_or(text).parse().map(on_loopback))
        .or_else(|_| text.parse())
        .map_err(|_| "write a port like 9464, or an IP address and a port like 0.0.0.0:9464")
}

pub fn main(args: Args) -> Result<(), Failure> {
    let mut observer = Observer::with_timeout(ACCOUNT_TIMEOUT)?;
    let Some(address) = args.listen else {
        let snapshot = observer.first_snapshot()?;
        snapshot.notes.iter().for_each(output::say);
        return output::show(&text(&observer, &snapshot), false);
    };
    let mut said = Vec::new();
    server::serve(address, || {
        // A service may start before the driver does.
        if observer.require_nvml().is_err()
            && let Ok(fresh) = Observer::with_timeout(ACCOUNT_TIMEOUT)
        {
            observer = fresh;
        }
        let snapshot = observer.snapshot();
        let new_notes = snapshot.notes.iter().filter(|note| !said.contains(*note));
        new_notes.for_each(output::say);
        said.clone_from(&snapshot.notes);
        text(&observer, &snapshot)
    })
}

fn text(observer: &Observer, snapshot: &Snapshot) -> String {
    series::of(snapshot, observer.require_nvml().is_ok()).into_text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_loopback_unless_it_names_another() {
        for (text, meant) in [
            ("9464", "127.0.0.1:9464"),
            (":9464", "127.0.0.1:9464"),
            ("localhost:9464", "127.0.0.1:9464"),
            ("0.0.0.0:9464", "0.0.0.0:9464"),
            ("[::1]:9464", "[::1]:9464"),
        ] {
            assert_eq!(address(text).unwrap().to_string(), meant);
        }
        for text in ["", ":", "65536", "127.0.0.1", "::1", "node:9464"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
