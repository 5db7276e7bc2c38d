//! The engine on the simulated card. Only promises are asserted, never where a block lands.

/// Runs each of these functions as two tests, for an engine with hooks and one without.
macro_rules! with_and_without_hooks {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn hooked() {
                super::$test(true);
            }

            #[test]
            fn unhooked() {
                super::$test(false);
            }
        }
    )*};
}

mod affine;
mod barriers;
mod cards;
mod compaction;
mod costs;
mod deadlines;
mod exports;
mod failed_moves;
mod failures;
mod limits;
mod mover;
mod own_order;
mod pacing;
mod pattern;
mod random;
mod resets;
mod rig;
mod tiering;
