//! A bounded table of the tokens that have followed each context.

use std::collections::HashMap;

/// The most tokens that are kept for a context.
const KEPT: usize = 8;
/// A context's record counts for at most so many observations, so that it follows the text.
const MOST_WEIGHT: f32 = 3.0;

/// What has followed one context.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    /// Of all observations.
    pub weight: f32,
    /// The leading tokens, each with its part of that weight. A free place has none.
    pub tokens: [(u32, f32); KEPT],
}

impl Record {
    fn add(&mut self, weight: f32, chances: &[(u32, f32)]) {
        let kept = ((MOST_WEIGHT - weight) / self.weight).min(1.0);
        self.weight = self.weight * kept + weight;
        self.tokens.iter_mut().for_each(|(_, part)| *part *= kept);
        for &(token, chance) in chances {
            if let Some((_, part)) = self.tokens.iter_mut().find(|(known, _)| *known == token) {
                *part += weight * chance;
            } else if let Some(least) = self.tokens.iter_mut().min_by(|a, b| a.1.total_cmp(&b.1))
                && least.1 < weight * chance
            {
                *least = (token, weight * chance);
            }
        }
    }
}

/// When the recent half is full it becomes the older one, so a record stays for as long as it is fed.
#[derive(Clone)]
pub(super) struct Table {
    recent: HashMap<u64, Record>,
    older: HashMap<u64, Record>,
    most_records: usize,
}

impl Table {
    pub fn new(most_records: usize) -> Self {
        Self { recent: HashMap::new(), older: HashMap::new(), most_records }
    }

    pub fn get(&self, key: u64) -> Option<&Record> {
        self.recent.get(&key).or_else(|| self.older.get(&key))
    }

    /// Adds an observation of this `weight`, in which each token had its chance.
    pub fn add(&mut self, key: u64, weight: f32, chances: &[(u32, f32)]) {
        if 2 * self.recent.len() >= self.most_records {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default()).add(weight, chances);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_keeps_the_records_that_are_fed() {
        let mut table = Table::new(100);
        for key in 1..1000 {
            table.add(key, 1.0, &[(7, 1.0)]);
            table.add(0, 1.0, &[(key as u32 / 500, 0.5)]);
            assert!(table.recent.len() + table.older.len() <= 100);
        }
        assert!(table.get(1).is_none() && table.get(999).is_some());
        let Record { weight, tokens } = *table.get(0).unwrap();
        let part = |token| tokens.iter().filter(|it| it.0 == token).map(|it| it.1).sum::<f32>();
        assert!(weight == MOST_WEIGHT && part(0) < 0.01 && part(1) > 0.49 * weight, "it has followed the text");
    }
}
