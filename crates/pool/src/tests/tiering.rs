//! The tiering policy on made-up traces. The costs are those of an H200, roughly.

use super::{MIB, OneStream};
use crate::{Exchange, GRANULE, Growth, Location, Remap, Request, Span, Work};

const GIB: u64 = 1 << 30;
const CARD_BYTES_PER_MS: f64 = 4000e6;
/// For a kernel that streams through host pages.
const LINK_BYTES_PER_MS: f64 = 51e6;
const MOVED_BYTES_PER_MS: f64 = 40e6;
const CLOSING_MS: f64 = 0.15;
/// How much longer a matrix product takes with all of its operands on the host.
const PRODUCT_SLOWDOWN: f64 = 65.0;

/// A pool that is driven as the manager drives it, and a clock.
struct Machine {
    stream: OneStream,
    card_bytes: u64,
    /// Without it, named pages stay where they are.
    brings_back: bool,
    work: Work,
    ms: f64,
    moved_bytes: u64,
}

impl Machine {
    fn new(card_bytes: u64) -> Self {
        let mut stream = OneStream::new();
        stream.pool.set_naming(true);
        Self {
            stream,
            card_bytes,
            brings_back: true,
            work: Work::Single,
            ms: 0.0,
            moved_bytes: 0,
        }
    }

    fn room_bytes(&self) -> u64 {
        self.card_bytes - self.stream.pool.usage().card_bytes()
    }

    fn stop_and_release(&mut self, room_bytes: u64) {
        self.stream.fence();
        self.ms += CLOSING_MS;
        while self.room_bytes() < room_bytes {
            let pool = &mut self.stream.pool;
            let Some(page) = pool.take_idle_pages(pool.now(), 1).pop() else {
                break;
            };
            pool.released(page);
        }
    }

    fn carry_out(&mut self, Exchange { out, back }: Exchange) {
        let pool = &mut self.stream.pool;
        pool.set_remapping(true);
        for (pages, to) in [(&out, Location::Host), (&back, Location::Card)] {
            for &page in pages {
                assert_ne!(pool.location_of(page.offset), to);
                pool.commit_remap(Remap::whole(page), to);
            }
        }
        pool.set_remapping(false);
        assert!(pool.usage().card_bytes() <= self.card_bytes);
        let [out_bytes, back_bytes] = [out, back].map(|pages| Span::total_bytes(&pages));
        self.moved_bytes += out_bytes + back_bytes;
        self.ms += out_bytes.max(back_bytes) as f64 / MOVED_BYTES_PER_MS;
    }

    fn allocate(&mut self, bytes: u64) -> Span {
        let arena = Some(self.stream.arena);
        let request = Request { bytes, arena };
        loop {
            let (room_bytes, pool) = (self.room_bytes(), &mut self.stream.pool);
            let grow = |pool: &mut crate::Pool| {
                let plan = pool.plan(request, Growth::Least, room_bytes).ok()?;
                Some(pool.commit(plan))
            };
            if let Some(offset) = pool.allocate(request).or_else(|| grow(pool)) {
                return Span::new(offset, bytes);
            }
            let needed_bytes = bytes.next_multiple_of(GRANULE);
            self.stop_and_release(needed_bytes);
            if self.room_bytes() < needed_bytes {
                let missing_bytes = needed_bytes - self.room_bytes();
                let eviction = self.stream.pool.victims().evict(missing_bytes);
                self.carry_out(eviction);
            }
        }
    }

    fn free(&mut self, block: Span) {
        self.stream.free(block.offset);
    }

    /// Names the blocks, and returns their size and how much of that is on the host afterwards.
    fn name(&mut self, blocks: &[Span]) -> (f64, f64) {
        let mut named = self
            .stream
            .pool
            .name(self.work, blocks.iter().map(|it| it.offset));
        if self.brings_back && named.page_bytes() > 0 {
            let room_bytes = self.room_bytes() + self.stream.pool.free_card_bytes();
            let pool = &mut self.stream.pool;
            if !pool.victims().exchange(&named, room_bytes).back.is_empty() {
                pool.update_named(&mut named, room_bytes);
                self.stop_and_release(named.page_bytes());
                let exchange = self.stream.pool.victims().exchange(&named, room_bytes);
                self.carry_out(exchange);
            }
        }
        let on_host = |it: &Span| self.stream.pool.host_bytes_in(it.offset, it.bytes);
        let host_bytes: u64 = blocks.iter().map(on_host).sum();
        (Span::total_bytes(blocks) as f64, host_bytes as f64)
    }

    fn stream_through(&mut self, blocks: &[Span]) {
        let (bytes, host_bytes) = self.name(blocks);
        self.ms += (bytes - host_bytes) / CARD_BYTES_PER_MS + host_bytes / LINK_BYTES_PER_MS;
    }

    fn multiply(&mut self, ms: f64, blocks: &[Span]) {
        let (bytes, host_bytes) = self.name(blocks);
        self.ms += ms * (1.0 + (PRODUCT_SLOWDOWN - 1.0) * host_bytes / bytes);
    }

    /// How long `work` takes, and how much it moves.
    fn measure(&mut self, work: impl FnOnce(&mut Self)) -> (f64, u64) {
        (self.ms, self.moved_bytes) = (0.0, 0);
        work(self);
        self.stream.pool.check_invariants();
        (self.ms, self.moved_bytes)
    }

    /// Allocates and fills a data set.
    fn upload(&mut self, bytes: u64, arrays: u64) -> Vec<Span> {
        let array = |_| {
            let array = self.allocate(bytes / arrays);
            self.stream_through(&[array]);
            array
        };
        (0..arrays).map(array).collect()
    }

    fn pass(&mut self, set: &[Span], kernels: usize) -> f64 {
        let launches = set.iter().flat_map(|&it| std::iter::repeat_n(it, kernels));
        (self.measure(|machine| launches.for_each(|it| machine.stream_through(&[it])))).0
    }
}

fn full_speed_ms(set: &[Span], kernels: usize) -> f64 {
    Span::total_bytes(set) as f64 * kernels as f64 / CARD_BYTES_PER_MS
}

#[test]
fn a_new_set_runs_at_full_speed_and_so_does_the_old_one_from_its_third_pass() {
    for (old_gib, new_gib) in [(4, 4), (2, 5), (5, 2)] {
        for (arrays, kernels) in [(1, 1), (1, 3), (16, 1), (16, 3), (100, 2)] {
            let mut machine = Machine::new(6 * GIB);
            let old = machine.upload(old_gib * GIB, arrays);
            (0..3).for_each(|_| _ = machine.pass(&old, kernels));
            let new = machine.upload(new_gib * GIB, arrays);
            for (set, slow_passes) in [(&new, 1), (&old, 2)] {
                let passes = [(); 5].map(|()| machine.pass(set, kernels));
                let is_fast = |&ms: &f64| ms <= 1.1 * full_speed_ms(set, kernels);
                assert!(
                    passes[slow_passes..].iter().all(is_fast),
                    "{old_gib} and {new_gib} GiB in {arrays} arrays, {kernels} kernels: {passes:?}"
                );
            }
        }
    }
}

#[test]
fn a_loop_over_both_sets_costs_little_more_than_fixed_placement() {
    for arrays in [1, 16] {
        for kernels in [1, 2, 3, 5, 8, 12, 16, 17, 40] {
            let [tiered_ms, fixed_ms] = [true, false].map(|brings_back| {
                let mut machine = Machine::new(6 * GIB);
                let sets = [(); 2].map(|()| machine.upload(4 * GIB, arrays)).concat();
                machine.brings_back = brings_back;
                (0..10).map(|_| machine.pass(&sets, kernels)).sum::<f64>()
            });
            assert!(
                tiered_ms <= 1.2 * fixed_ms,
                "{arrays} arrays, {kernels} kernels: {tiered_ms} ms against {fixed_ms}"
            );
        }
    }
}

#[test]
fn shuffled_chunks_of_more_than_fits_do_not_displace_the_weights_or_each_other() {
    for kernels in [1, 2, 4] {
        let [tiered_ms, fixed_ms] = [true, false].map(|brings_back| {
            let mut machine = Machine::new(6 * GIB);
            let mut chunks = machine.upload(8 * GIB, 64);
            let weights = machine.upload(GIB / 4, 4);
            machine.brings_back = brings_back;
            let epoch = |epoch: u64| {
                chunks.sort_by_key(|it| (it.offset / MIB * (epoch + 3) % 1009).pow(3) % 1013);
                let turn = |&chunk| machine.pass(&[chunk], kernels) + machine.pass(&weights, 1);
                chunks.iter().map(turn).sum::<f64>()
            };
            (0..10).map(epoch).sum::<f64>()
        });
        println!("{kernels} kernels: {tiered_ms:.0} ms against {fixed_ms:.0}");
        assert!(tiered_ms <= 1.2 * fixed_ms);
    }
}

#[test]
fn a_loop_with_temporaries_over_more_than_fits_does_not_thrash() {
    for (arrays, kernels) in [(1, 1), (16, 1), (16, 3)] {
        let [tiered_ms, fixed_ms] = [true, false].map(|brings_back| {
            let mut machine = Machine::new(6 * GIB);
            let sets = [(); 2].map(|()| machine.upload(4 * GIB, arrays)).concat();
            machine.brings_back = brings_back;
            let turn = |machine: &mut Machine, array: Span| {
                let temporary = machine.allocate(array.bytes / 4);
                (0..kernels).for_each(|_| machine.stream_through(&[array, temporary]));
                machine.free(temporary);
                machine.stream_through(&[array]);
            };
            let mut pass =
                || machine.measure(|machine| sets.iter().for_each(|&it| turn(machine, it)));
            let passes = [(); 10].map(|()| pass());
            // It takes two turns to learn what the loop needs.
            passes[2..].iter().map(|pass| pass.0).sum::<f64>()
        });
        println!("{arrays} arrays, {kernels} kernels: {tiered_ms:.0} ms against {fixed_ms:.0}");
        assert!(tiered_ms <= 1.2 * fixed_ms);
    }
}

#[test]
fn a_set_that_the_program_settles_on_comes_back_however_they_took_turns_before() {
    let mut machine = Machine::new(6 * GIB);
    let sets = [(); 2].map(|()| machine.upload(4 * GIB, 1));
    for set in sets.iter().cycle().take(4) {
        let passes = [(); 24].map(|()| machine.pass(set, 1));
        assert!(passes[20] <= 1.1 * full_speed_ms(set, 1), "{passes:?}");
        (0..3).for_each(|_| _ = machine.pass(&sets.concat(), 2));
    }
}

/// What the last of ten turns moves, where calls are graphs unless `turn` says otherwise.
fn moved_by_graphs(machine: &mut Machine, turn: impl Fn(&mut Machine)) -> u64 {
    machine.work = Work::Graph;
    [(); 10].map(|()| machine.measure(&turn))[9].1
}

#[test]
fn a_block_that_more_nodes_use_does_not_displace_a_new_one() {
    for launches in 1..4 {
        let mut machine = Machine::new(6 * GIB);
        let sum = machine.upload(4 * GIB, 1)[0];
        let moved_bytes = moved_by_graphs(&mut machine, |machine| {
            let term = machine.upload(4 * GIB, 1)[0];
            (0..launches).for_each(|_| machine.stream_through(&[sum, sum, term]));
            machine.free(term);
        });
        assert_eq!(moved_bytes, 0, "{launches} launches");
    }
}

#[test]
fn a_block_that_more_nodes_use_does_not_displace_one_that_more_calls_do() {
    let cases = [4, 16, 20, 40].map(|launches| [(launches, Work::Single), (launches, Work::Graph)]);
    for (launches, work) in cases.concat() {
        let mut machine = Machine::new(6 * GIB);
        let [cold, hot] = [(); 2].map(|()| machine.upload(4 * GIB, 1)[0]);
        let moved_bytes = moved_by_graphs(&mut machine, |machine| {
            machine.work = work;
            (0..launches).for_each(|_| machine.stream_through(&[hot]));
            machine.work = Work::Graph;
            (0..2).for_each(|_| machine.stream_through(&[cold, cold, hot]));
        });
        let host_bytes = machine.stream.pool.host_bytes_in(hot.offset, hot.bytes);
        assert_eq!((moved_bytes, host_bytes), (0, 0), "{launches} × {work:?}");
    }
}

#[test]
fn weights_come_back_for_their_optimisers_state_when_a_step_is_one_graph() {
    // Naming begins when memory gets short, which may be before, between or after the two are filled.
    let [unnamed, single, graph] = [None, Some(Work::Single), Some(Work::Graph)];
    for filled_by in [[unnamed; 2], [unnamed, single], [single; 2], [graph; 2]] {
        let mut machine = Machine::new(6 * GIB);
        let [weights, state] = filled_by.map(|work| {
            machine.stream.pool.set_naming(work.is_some());
            let block = machine.allocate(2 * GIB);
            if let Some(work) = work {
                machine.work = work;
                machine.stream_through(&[block]);
            }
            block
        });
        // Uploading a batch gives the state a wait before the first step too.
        machine.upload(64 * MIB, 1);
        machine.stream.pool.set_naming(true);
        machine.work = Work::Graph;
        for _ in 0..2 {
            let scratch = machine.allocate(3 * GIB);
            machine.stream_through(&[[weights; 3].as_slice(), &[state], &[scratch; 9]].concat());
            machine.free(scratch);
        }
        let host_bytes = (machine.stream.pool).host_bytes_in(weights.offset, weights.bytes);
        assert_eq!(host_bytes, 0, "filled by {filled_by:?}");
    }
}

/// GPT-2 medium with AdamW, as PyTorch runs it.
struct Training {
    /// A weight, and its two moments.
    weights: Vec<[Span; 3]>,
}

impl Training {
    /// A tensor of the hidden size, for a whole batch.
    const HIDDEN_BYTES: u64 = 16 * MIB;
    const PRODUCT_MS_PER_MIB: f64 = 0.016;
    /// The optimiser's kernels take this many tensors at a time.
    const GROUP: usize = 24;

    fn new(machine: &mut Machine) -> Self {
        let sizes = [[12, 4, 16, 16].repeat(24), vec![196]].concat();
        let mut all = || Vec::from_iter(sizes.iter().map(|mib| machine.upload(mib * MIB, 1)[0]));
        let (weights, first, second) = (all(), all(), all());
        let weights = (0..sizes.len()).map(|it| [weights[it], first[it], second[it]]);
        Self {
            weights: weights.collect(),
        }
    }

    fn step(&self, machine: &mut Machine) {
        let product_ms = |weight: Span| (weight.bytes / MIB) as f64 * Self::PRODUCT_MS_PER_MIB;
        // Each product's input and output are kept for the backward pass.
        let (mut input, mut saved) = (machine.allocate(Self::HIDDEN_BYTES), Vec::new());
        for (index, &[weight, ..]) in self.weights.iter().enumerate() {
            let width = [3, 1, 4, 1][index % 4] * if weight.bytes > 16 * MIB { 16 } else { 1 };
            let output = machine.allocate(width * Self::HIDDEN_BYTES);
            machine.multiply(product_ms(weight), &[input, weight, output]);
            let next = machine.allocate([1, 1, 4, 1][index % 4] * Self::HIDDEN_BYTES);
            machine.stream_through(&[output, next]);
            saved.push((std::mem::replace(&mut input, next), output));
        }
        let (mut flowing, mut gradients) = (input, Vec::new());
        for (&[weight, ..], (input, output)) in self.weights.iter().zip(saved).rev() {
            let of_output = machine.allocate(output.bytes);
            machine.stream_through(&[flowing, output, of_output]);
            [flowing, output]
                .into_iter()
                .for_each(|it| machine.free(it));
            flowing = machine.allocate(input.bytes);
            machine.multiply(product_ms(weight), &[of_output, weight, flowing]);
            let gradient = machine.allocate(weight.bytes);
            machine.multiply(product_ms(weight), &[of_output, input, gradient]);
            [of_output, input]
                .into_iter()
                .for_each(|it| machine.free(it));
            gradients.insert(0, gradient);
        }
        machine.free(flowing);

        let with_gradient = |(own, gradient): (&[Span; 3], _)| [&own[..], &[gradient]].concat();
        let mut tensors = Vec::from_iter(self.weights.iter().zip(gradients).map(with_gradient));
        let for_each = |machine: &mut Machine, tensors: &[Vec<Span>], roles: &[usize]| {
            for group in tensors.chunks(Self::GROUP) {
                let blocks = group
                    .iter()
                    .flat_map(|it| roles.iter().map(|&role| it[role]));
                machine.stream_through(&Vec::from_iter(blocks));
            }
        };
        for roles in [&[0][..], &[1, 3], &[2], &[2, 3]] {
            for_each(machine, &tensors, roles);
        }
        (tensors.iter_mut()).for_each(|it| it.push(machine.allocate(it[0].bytes)));
        for roles in [&[2, 4][..], &[4], &[4], &[0, 1, 4]] {
            for_each(machine, &tensors, roles);
        }
        (tensors.iter().flat_map(|it| &it[3..])).for_each(|&it| machine.free(it));
    }
}

/// The time of a warm step on a card of this size, what it moves, and the peak of live memory.
fn train(card_bytes: u64) -> (f64, u64, u64) {
    let mut machine = Machine::new(card_bytes);
    let training = Training::new(&mut machine);
    let steps = [(); 8].map(|()| machine.measure(|machine| training.step(machine)));
    let (ms, moved_bytes) = steps[4..]
        .iter()
        .fold((0.0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    (
        ms / 4.0,
        moved_bytes / 4,
        machine.stream.pool.usage().peak_live_bytes,
    )
}

#[test]
fn a_training_step_moves_little_more_than_what_does_not_fit() {
    let (free_ms, _, peak_bytes) = train(64 * GIB);
    for (percent, most_slowdown) in [(115, 3.1), (140, 4.9)] {
        let card_bytes = peak_bytes * 100 / percent;
        let (ms, moved_bytes, _) = train(card_bytes);
        // What does not fit must leave and come back.
        let least_bytes = 2 * (peak_bytes - card_bytes);
        let (slowdown, excess) = (ms / free_ms, moved_bytes as f64 / least_bytes as f64);
        println!("{percent}%: {slowdown:.2} times as long, moving {excess:.2} times the least");
        assert!(slowdown <= most_slowdown && excess <= 1.15);
    }
}

#[test]
fn a_new_block_never_gets_the_host_pages_of_a_freed_one() {
    let mut machine = Machine::new(GIB);
    let [old, new] = [(); 2].map(|()| machine.allocate(GIB));
    machine.free(old);
    assert_eq!(machine.stream.pool.usage().host_bytes, 0);
    machine.free(new);
    let (_, moved_bytes) = machine.measure(|machine| _ = machine.allocate(GIB));
    assert_eq!((moved_bytes, machine.stream.pool.spilled_bytes()), (0, 0));
}
