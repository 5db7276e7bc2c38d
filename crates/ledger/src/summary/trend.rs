//! Whether a series of levels keeps rising.

/// How many levels of a longer series are looked at.
pub const LEVELS: u64 = 33;

/// Below this share of its mean rate at the end, a rise is levelling off.
pub const LATE_RATE: f64 = 0.6;

/// Which of [`LEVELS`] even windows the `index`th of `count` moments falls in.
pub fn window(index: u64, count: u64) -> u64 {
    if count <= LEVELS {
        index
    } else {
        (u128::from(index) * u128::from(LEVELS - 1) / u128::from(count - 1)) as u64
    }
}

/// Whether `levels`, at even steps, rise again and again, and still do at their end.
///
/// What counts is the floor below which they never return. The first step is left out of the rate,
/// since it includes whatever is made only once.
pub fn keeps_rising(levels: &[u64]) -> bool {
    let mut floors = levels.to_vec();
    for index in (1..floors.len()).rev() {
        floors[index - 1] = floors[index - 1].min(floors[index]);
    }
    let [_, second, .., last] = floors[..] else {
        return false;
    };
    let steps = floors.len() - 1;
    let rises = floors.windows(2).filter(|it| it[1] > it[0]).count();
    let falls = levels.windows(2).map(|it| it[0].saturating_sub(it[1]));
    let largest_fall = falls.max().unwrap_or(0);

    let late_steps = steps.div_ceil(4);
    let rate = (last - second) as f64 / (steps - 1) as f64;
    let late_rate = (last - floors[steps - late_steps]) as f64 / late_steps as f64;
    rises >= steps.min(3).max(steps / 4)
        && (last - second) / 2 > largest_fall
        && late_rate >= rate * LATE_RATE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaks_rise() {
        let noisy: Vec<_> = (0..33).map(|it| it * 10 + it % 3 * 15).collect();
        let in_fits: Vec<_> = (0..33).map(|it| it / 3 * 10).collect();
        for levels in [
            &[0, 10, 20][..],
            &[0, 500, 510, 520],
            &[0, 10, 30, 70],
            &noisy,
            &in_fits,
        ] {
            assert!(keeps_rising(levels), "{levels:?}");
        }
    }

    #[test]
    fn warm_ups_waves_and_single_steps_do_not() {
        let waves: Vec<_> = (0..33).map(|it| it % 11 * 10).collect();
        let warm: Vec<_> = (0..33).map(|it| it.min(24) * 10).collect();
        let slowing = [0, 640, 960, 1120, 1200, 1240, 1260];
        for levels in [
            &[0, 10][..],
            &[0, 10, 10],
            &[0, 0, 10],
            &slowing,
            &waves,
            &warm,
        ] {
            assert!(!keeps_rising(levels), "{levels:?}");
        }
    }
}
