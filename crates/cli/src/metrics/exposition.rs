//! The metrics' names, and their text. Dashboards depend on names and labels, so they are only ever added.

use std::collections::BTreeMap;
use std::fmt;

use ebbtide_ledger::Printable;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use strum::EnumMessage;

/// Each one's comment is its help text. Those that end in `Total` are counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumMessage, strum::AsRefStr)]
#[strum(prefix = "ebbtide_", serialize_all = "snake_case")]
pub enum Metric {
    /// Whether NVML can be used. Without it, only managed processes are seen.
    NvmlUp,
    /// A card's name.
    CardInfo,
    /// A card's size.
    CardSizeBytes,
    /// A card's memory, as the driver divides it.
    CardMemoryBytes,
    /// In a container, what is used beyond the known figures of the processes in it.
    CardOutsideBytes,
    /// Whose a process is, and what it runs.
    ProcessInfo,
    /// 1 for the state that a process is in. A dead one is listed while it still holds memory.
    ProcessState,
    /// When a process started, in Unix time.
    ProcessStartTimeSeconds,
    /// The driver's figure for a process: held, context and unexplained together.
    ProcessDriverBytes,
    /// What a pause has taken off the card.
    ProcessPausedBytes,
    /// Whether a managed process gave its account.
    ProcessUp,
    /// Memory taken from the driver, by library and state.
    ProcessHeldBytes,
    /// What the driver took for the process itself.
    ProcessContextBytes,
    /// The driver's figure less held and context.
    ProcessUnexplainedBytes,
    /// The most that held and context may be together.
    ProcessLimitBytes,
    /// Requests that found no room, even after reclaim.
    ProcessFailuresTotal,
    /// Live memory that is on the host, by library.
    ProcessSpilledBytes,
    /// The most that was ever on the host.
    ProcessPeakSpilledBytes,
    /// Host memory that a process has pinned.
    ProcessPinnedBytes,
    /// Live memory copied to the host, or back to the card.
    ProcessMovedBytesTotal,
    /// Stranded memory that compaction has freed.
    ProcessCompactedBytesTotal,
    /// How long GPU work was held up while pages moved.
    ProcessMovingSecondsTotal,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    /// These and one more. The format has no escape for control characters, which would steer the
    /// terminal that shows it, so they are spelled out.
    pub fn with(&self, name: &'static str, value: impl ToString) -> Self {
        let label = (name, Printable(&value.to_string()).to_string());
        Self([&self.0[..], &[label]].concat())
    }
}

/// Series in a fixed order, and none of them twice.
#[derive(Debug, Default)]
pub struct Exposition(BTreeMap<Metric, BTreeMap<Labels, f64>>);

impl Exposition {
    /// A figure that is not known gets no series.
    pub fn set(&mut self, metric: Metric, labels: &Labels, value: impl Into<Option<u64>>) {
        if let Some(value) = value.into() {
            *self.value(metric, labels) = value as f64;
        }
    }

    /// It starts at 0.
    pub fn value(&mut self, metric: Metric, labels: &Labels) -> &mut f64 {
        let family = self.0.entry(metric).or_default();
        family.entry(labels.clone()).or_default()
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (metric, family) in &self.0 {
            // The encoder adds a counter's suffix.
            let (name, kind) = match metric.as_ref().strip_suffix("_total") {
                Some(name) => (name, MetricType::Counter),
                None => (metric.as_ref(), MetricType::Gauge),
            };
            let help = metric.get_documentation().unwrap_or_default();
            let mut encoder = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in family {
                let mut series = encoder.encode_family(&labels.0)?;
                match kind {
                    MetricType::Counter => {
                        series.encode_counter::<NoLabelSet, _, f64>(value, None)?;
                    }
                    _ => series.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
