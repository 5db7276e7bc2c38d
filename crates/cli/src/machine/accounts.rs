//! The accounts that managed processes report over their control sockets.

use std::time::Duration;

use ebbtide_control::protocol::Request;
use ebbtide_control::{Calls, Peer};
use ebbtide_ledger::account::{Account, Detail};

use super::paused::Paused;
use super::proc::LocalProcess;
use super::{Snapshot, State, Totals};

/// Each managed process, with its account if it gave one.
pub struct Accounts(Vec<(LocalProcess, Option<Account>)>);

impl Accounts {
    /// Asks all but those that cannot answer. They are asked at once, so `timeout` is the most that
    /// hung processes cost together.
    pub fn gather(paused: &[Paused], timeout: Duration, notes: &mut Vec<String>) -> Self {
        let (mut accounts, mut awake) = (Vec::new(), Vec::new());
        // Under `run`, `pause` and `resume` are managed themselves.
        let others = (ebbtide_control::peers().into_iter())
            .filter(|peer| peer.pid != Peer::UNSEEN && !peer.is_own());
        for (local, peer) in others.filter_map(|peer| Some((LocalProcess::find(peer.pid)?, peer))) {
            if local.stopped || paused.iter().any(|it| it.local.pid == local.pid) {
                accounts.push((local, None));
            } else {
                awake.push(peer);
            }
        }
        let detail = Detail::Totals;
        for (peer, answer) in Calls::start(awake, &Request::Account { detail }).finish(timeout) {
            // One that has ended meanwhile is not hung.
            if let Some(local) = LocalProcess::find(peer.pid) {
                let answer = answer.inspect_err(|why| notes.push(format!("No account: {why}.")));
                accounts.push((local, answer.ok()));
            }
        }
        Self(accounts)
    }

    pub fn unanswered(&self) -> impl Iterator<Item = &LocalProcess> {
        let unanswered = self.0.iter().filter(|(_, account)| account.is_none());
        unanswered.map(|(local, _)| local)
    }

    pub fn add_to(&self, snapshot: &mut Snapshot) {
        for (local, account) in &self.0 {
            if let Some(account) = account {
                add(snapshot, local, account);
            }
        }
    }

    pub fn mark_managed(&self, snapshot: &mut Snapshot) {
        for process in snapshot
            .processes_mut()
            .filter(|it| it.state != State::Dead)
        {
            let found = self.0.iter().find(|it| it.0.pid == process.identity.pid);
            process.managed = found.is_some();
            process.pinned_bytes = found.and_then(|it| Some(it.1.as_ref()?.pinned.held_bytes));
        }
    }
}

fn add(snapshot: &mut Snapshot, local: &LocalProcess, account: &Account) {
    for own in &account.cards {
        let card = snapshot.card_or_new(&own.uuid, own.total_bytes);
        if card.index.is_none() && own.free_bytes.is_some() {
            card.free_bytes = own.free_bytes;
            card.used_bytes = (own.free_bytes).map(|free| own.total_bytes.saturating_sub(free));
        }
        card.process_or_new(local).account = Some(Totals {
            figures: own.figures,
            moves: own.moves,
            context_bytes: own.context_bytes,
            unexplained_bytes: own.unexplained_bytes,
            limit_bytes: own.limit_bytes,
            failures: own.failures,
            libraries: own.libraries.clone(),
        });
    }
    // Without NVML's pids, a process was listed on every card that it has open. Its account says
    // which of them it uses.
    if !account.cards.is_empty() {
        for card in &mut snapshot.cards {
            (card.processes)
                .retain(|it| it.identity.pid != local.pid || it.listed || it.account.is_some());
        }
    }
}
