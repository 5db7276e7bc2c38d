//! An ordered map kept as short sorted arrays. Most pools have some tens of free ranges, which then
//! lie in one array: searching and walking that is twice as fast as in a `BTreeMap`.

/// A longer array is halved, which bounds what one insertion shifts.
const LONGEST: usize = 128;

pub(crate) struct Sorted<K, V> {
    /// Never empty, and only a lone array is ever empty.
    arrays: Vec<Vec<(K, V)>>,
    /// For each array but the first, a key that is above all earlier arrays' and above none of its own.
    bounds: Vec<K>,
    len: usize,
}

impl<K, V> Default for Sorted<K, V> {
    fn default() -> Self {
        Self {
            arrays: vec![Vec::new()],
            bounds: Vec::new(),
            len: 0,
        }
    }
}

impl<K: Ord + Copy, V: Copy> Sorted<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The array and the index at which `key` is, or would be put.
    #[inline]
    fn locate(&self, key: K) -> (usize, usize) {
        let array = self.bounds.partition_point(|&bound| bound <= key);
        (
            array,
            self.arrays[array].partition_point(|&(other, _)| other < key),
        )
    }

    pub fn get(&self, key: K) -> Option<V> {
        self.from(key)
            .next()
            .filter(|&(found, _)| found == key)
            .map(|(_, value)| value)
    }

    /// The entries from `key` on, in order.
    #[inline]
    pub fn from(&self, key: K) -> impl Iterator<Item = (K, V)> {
        let (array, index) = self.locate(key);
        self.arrays[array][index..]
            .iter()
            .chain(self.arrays[array + 1..].iter().flatten())
            .copied()
    }

    /// The last entry before `key`.
    pub fn before(&self, key: K) -> Option<(K, V)> {
        let (array, index) = self.locate(key);
        self.arrays[array][..index]
            .last()
            .or_else(|| self.arrays[..array].last()?.last())
            .copied()
    }

    /// Replaces any entry with that key.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        let (array, index) = self.locate(key);
        let entries = &mut self.arrays[array];
        if let Some(entry) = entries.get_mut(index).filter(|(found, _)| *found == key) {
            entry.1 = value;
            return;
        }
        entries.insert(index, (key, value));
        self.len += 1;
        if entries.len() > LONGEST {
            let upper = entries.split_off(LONGEST / 2);
            self.bounds.insert(array, upper[0].0);
            self.arrays.insert(array + 1, upper);
        }
    }

    /// The key must be there.
    #[inline]
    pub fn remove(&mut self, key: K) {
        let (array, index) = self.locate(key);
        let (removed, _) = self.arrays[array].remove(index);
        assert!(removed == key, "a removed key is in the map");
        self.len -= 1;
        if self.arrays[array].is_empty() && self.arrays.len() > 1 {
            self.arrays.remove(array);
            self.bounds.remove(array.saturating_sub(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Sorted;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_a_tree_as_it_fills_and_empties(keys in prop::collection::vec(0..600u32, 0..900)) {
            let (mut sorted, mut tree) = (Sorted::default(), BTreeMap::new());
            let filling = keys.iter().map(|&key| (key, true));
            for (step, (key, insert)) in filling.clone().chain(keys.iter().map(|&key| (key, false))).chain(filling).enumerate() {
                if insert {
                    sorted.insert(key, step);
                    tree.insert(key, step);
                } else if tree.remove(&key).is_some() {
                    sorted.remove(key);
                }
                let probe = (key * 7 + 1) % 601;
                prop_assert_eq!(sorted.len(), tree.len());
                prop_assert_eq!(sorted.get(probe), tree.get(&probe).copied());
                prop_assert_eq!(sorted.before(probe), tree.range(..probe).next_back().map(|(&k, &v)| (k, v)));
                prop_assert!(sorted.from(probe).eq(tree.range(probe..).map(|(&k, &v)| (k, v))));
            }
        }
    }
}
