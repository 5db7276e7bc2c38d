//! Loops that a library runs, in which all blocks have the same line of the user's.

use super::{MIB, Program};
use crate::summary::{Kind, Role, Step};

const LAYERS: usize = 4;
/// The lines of a layer that allocate.
const OPERATIONS: u32 = 10;
const LEAKING_LINE: u32 = 107;

/// Trains with batches of varying sizes, and evaluates now and then.
pub struct Trainer {
    pub program: Program,
    random: u64,
}

impl Trainer {
    pub fn new(mut program: Program) -> Self {
        for _ in 0..200 {
            program.temporary("PyTorch", 3, 8 * MIB);
            program.allocate("PyTorch", 3, 4 * MIB);
        }
        Self { program, random: 1 }
    }

    /// At a line of the model, which the trainer calls from its line `phase`.
    pub fn allocate(&mut self, phase: u32, line: u32, bytes: u64) -> u64 {
        let inner = [
            ("torch/nn/functional.py", "linear", 5),
            ("torch/nn/modules/linear.py", "Linear.forward", 6),
            ("models/bert.py", "Output.forward", line),
            ("torch/nn/modules/module.py", "Module._call_impl", 7),
            ("models/trainer.py", "Trainer.train", phase),
        ];
        self.program.allocate_under("PyTorch", &inner, 21, bytes)
    }

    fn batch_bytes(&mut self) -> u64 {
        self.random = self.random * 48271 % 0x7fff_ffff;
        MIB / 2 + self.random % (2 * MIB)
    }

    /// `keeps` says whether a hook keeps one activation of the third layer, which is then returned.
    fn pass(&mut self, phase: u32, keeps: bool) -> Option<u64> {
        let (bytes, mut activations, mut kept) = (self.batch_bytes(), Vec::new(), None);
        for layer in 0..LAYERS {
            for line in 100..100 + OPERATIONS {
                let block = self.allocate(phase, line, bytes);
                match keeps && layer == 2 && line == LEAKING_LINE {
                    true => kept = Some(block),
                    false => activations.push(block),
                }
            }
        }
        activations.into_iter().for_each(|it| self.program.free(it));
        kept
    }

    pub fn step(&mut self, step: u32, keeps: bool) -> Option<u64> {
        if step % 50 == 49 {
            (0..5).for_each(|_| _ = self.pass(2, false));
        }
        self.pass(1, keeps)
    }

    fn after(steps: u32, mut each: impl FnMut(&mut Self, u32)) -> Program {
        let mut trainer = Self::new(Program::new());
        (0..steps).for_each(|step| each(&mut trainer, step));
        trainer.program.exit();
        trainer.program
    }
}

#[track_caller]
pub fn names_the_layer(program: &Program, blocks: u64) {
    let summary = program.summary();
    let [growth] = &summary.cards[0].growth[..] else {
        panic!("{:#?}", summary.cards[0].growth);
    };
    assert_eq!(growth.origin.place.as_ref().unwrap().line, 21);
    assert_eq!(growth.inner.as_ref().unwrap().line, LEAKING_LINE);
    assert!(
        growth.steps.abs_diff(blocks) <= 2 + blocks / 20,
        "{growth:#?}"
    );
}

#[track_caller]
pub fn is_sound(program: &Program) {
    let kinds: Vec<_> = program.findings().iter().map(|it| it.kind).collect();
    assert_eq!(kinds, [Kind::Peak, Kind::Survivors]);
}

#[test]
fn a_hook_that_keeps_an_activation_comes_first_with_its_layer() {
    // The activation is under 0.2% of the peak, so the second case leaks under 0.02% for each step.
    for every in [1, 10] {
        let program = Trainer::after(300, |it, step| _ = it.step(step, step % every == 0));
        names_the_layer(&program, (300 / every).into());
        let text = &program.findings()[0].text;
        let start = "PyTorch at train.py:21, in Output.forward (bert.py:107), grows steadily: ";
        assert!(text.starts_with(start), "{text}");
        let drawing = &program.summary().cards[0].drawing;
        let growing = drawing.stacks.iter().filter(|it| it.grows);
        let lines = growing.flat_map(|it| it.telling.iter().map(|&it| drawing.frames[it].line));
        assert_eq!(Vec::from_iter(lines), [LEAKING_LINE, 1]);
    }
    is_sound(&Trainer::after(300, |it, step| _ = it.step(step, false)));
}

#[test]
fn a_leak_is_found_if_it_begins_late_or_is_freed_with_the_model() {
    let program = Trainer::after(300, |it, step| _ = it.step(step, step >= 180));
    names_the_layer(&program, 120);

    let mut trainer = Trainer::new(Program::new());
    let kept: Vec<_> = (0..100).flat_map(|it| trainer.step(it, true)).collect();
    kept.into_iter().for_each(|it| trainer.program.free(it));
    names_the_layer(&trainer.program, 100);
}

#[test]
fn a_leak_in_evaluation_alone_is_found() {
    let program = Trainer::after(200, |it, step| {
        it.pass(1, false);
        if step % 50 == 49 {
            (0..5).for_each(|_| _ = it.pass(2, true));
        }
    });
    names_the_layer(&program, 20);
}

#[test]
fn a_single_evaluation_counts_towards_its_layers_leak() {
    let program = Trainer::after(200, |it, step| {
        (0..if step == 90 { 50 } else { 0 }).for_each(|_| _ = it.pass(2, true));
        it.pass(1, true);
    });
    names_the_layer(&program, 250);
}

#[test]
fn marks_give_the_layers_growth_for_each_step() {
    let program = Trainer::after(101, |it, step| {
        it.program.mark("step");
        it.step(step, true);
    });
    names_the_layer(&program, 100);
    assert_eq!(program.summary().cards[0].growth[0].step, Step::Mark);
}

#[test]
fn a_cache_that_warms_up_or_evicts_is_no_growth() {
    for warm_after in [1, 30, 150, 220] {
        is_sound(&Trainer::after(300, |it, step| {
            it.step(step, step < warm_after);
        }));
        // The user's own hook fills it.
        is_sound(&Trainer::after(300, |it, step| {
            it.step(step, false);
            if step < warm_after {
                it.program.allocate("PyTorch", 9, MIB);
            }
        }));
        let mut latest = std::collections::VecDeque::new();
        is_sound(&Trainer::after(300, |it, step| {
            latest.extend(it.step(step, true));
            if step >= warm_after {
                it.program.free(latest.pop_front().unwrap());
            }
        }));
    }
}

#[test]
fn a_hook_that_keeps_its_own_copies_grows_at_its_own_line() {
    let program = Trainer::after(300, |it, step| {
        it.step(step, false);
        it.program.allocate("PyTorch", 9, MIB);
    });
    let first = &program.findings()[0];
    assert_eq!((first.kind, first.step_bytes), (Kind::Growth, Some(MIB)));
}

#[test]
fn outputs_that_each_epoch_clears_are_no_growth() {
    for epoch in [20, 100, 150] {
        let mut outputs = Vec::new();
        is_sound(&Trainer::after(300, |it, step| {
            if step % epoch == 0 {
                outputs.drain(..).for_each(|block| it.program.free(block));
            }
            outputs.extend(it.step(step, true));
        }));
    }
}

#[test]
fn one_pass_through_many_layers_is_no_growth() {
    is_sound(&Trainer::after(80, |it, layer| {
        if layer == 0 {
            it.allocate(1, 99, MIB);
        }
        for line in 100..140 {
            let block = it.allocate(1, line, MIB);
            if line > 100 {
                it.program.free(block);
            }
        }
    }));
}

#[test]
fn a_kv_cache_that_is_freed_is_no_growth() {
    for (requests, marks) in [(1, false), (1, true), (2, false), (20, false)] {
        let mut trainer = Trainer::new(Program::new());
        for request in 1..=requests {
            // One is the library's, and one the user's.
            let mut caches = Vec::new();
            for token in 1..200 * request / requests {
                trainer.pass(1, false);
                let bytes = token * MIB / 16;
                let larger = vec![
                    trainer.allocate(1, 200, bytes),
                    (trainer.program).allocate("JAX", 30, bytes),
                ];
                let smaller = std::mem::replace(&mut caches, larger);
                smaller.into_iter().for_each(|it| trainer.program.free(it));
                if marks {
                    trainer.program.mark("token");
                }
            }
            caches.into_iter().for_each(|it| trainer.program.free(it));
        }
        let growth = &trainer.program.summary().cards[0].growth;
        assert!(growth.is_empty(), "{growth:#?}");
    }
}

#[test]
fn a_compiled_step_that_keeps_one_of_its_outputs_grows_among_larger_swings() {
    for leaks in [true, false] {
        let (mut trainer, mut outputs) = (Trainer::new(Program::new()), Vec::new());
        for _ in 0..100 {
            let (bytes, program) = (200 * trainer.batch_bytes(), &mut trainer.program);
            let new = [bytes, bytes, MIB].map(|bytes| program.allocate("JAX", 12, bytes));
            program.temporary("JAX", 12, bytes);
            outputs.drain(..).for_each(|it| program.free(it));
            outputs.extend(&new[..3 - usize::from(leaks)]);
        }
        let findings = trainer.program.findings();
        assert_eq!(findings[0].kind == Kind::Growth, leaks, "{findings:#?}");
        assert!(findings.iter().all(|it| it.kind != Kind::Churn));
    }
}

#[test]
fn churn_needs_a_line_that_makes_the_array_itself() {
    let churns = |library, inner: &[_]| {
        let mut program = Program::new();
        for _ in 0..20 {
            let block = program.allocate_under(library, inner, 5, MIB);
            program.free(block);
        }
        !program.summary().cards[0].churn.is_empty()
    };
    assert!(churns("PyTorch", &[]));
    assert!(churns("CuPy", &[("cupy/_creation/basic.py", "zeros", 1)]));
    assert!(!churns("CuPy", &[("cuml/cluster.py", "fit", 1)]));
    assert!(!churns("PyTorch", &[("torch/_tensor.py", "backward", 1)]));
    assert!(!churns("JAX", &[]) && !churns("cuFFT", &[]));
}

#[test]
fn the_peak_is_divided_by_the_innermost_part_of_training() {
    let mut program = Program::new();
    program.allocate_under("PyTorch", &[], 1, 1);
    assert!(program.summary().cards[0].peak_roles.is_empty());
    let step = ("torch/optim/adam.py", "Adam.step", 1);
    let closure = ("lightning/loops.py", "Closure.closure", 2);
    let forward = ("torch/nn/modules/module.py", "Module._call_impl", 3);
    let backward = ("torch/_tensor.py", "Tensor.backward", 4);
    let moved = ("torch/nn/modules/module.py", "Module._apply", 5);
    for (inner, bytes) in [
        (&[moved][..], 2),
        (&[forward, closure, step], 4),
        (&[backward, closure, step], 8),
        (&[step], 16),
        (&[closure, step], 32),
    ] {
        program.allocate_under("PyTorch", inner, 1, bytes);
    }
    let expected = [
        (Role::Parameters, 2),
        (Role::Activations, 4),
        (Role::Gradients, 8),
        (Role::OptimizerState, 16),
        (Role::Other, 33),
    ];
    assert_eq!(program.summary().cards[0].peak_roles, expected.into());
}
