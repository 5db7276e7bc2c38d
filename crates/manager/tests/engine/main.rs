//! The engine on the simulated card. Only promises are asserted, never where a block lands.

/// Runs each of these functions as two tests, one for each `Sight`.
macro_rules! for_both_sights {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn hooked() {
                super::$test(ebbtide_manager::Sight::Hooked);
            }

            #[test]
            fn blind() {
                super::$test(ebbtide_manager::Sight::Blind);
            }
        }
    )*};
}

mod barriers;
mod cards;
mod costs;
mod failures;
mod limits;
mod loose;
mod pattern;
mod random;
mod resets;
mod rig;
