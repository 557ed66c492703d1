//! How the rows of a segment descend from each other, and the walk that takes a recurrence through them.

use smallvec::SmallVec;

use super::{Pass, Segment};

/// The most rows in a segment that is a tree.
pub(crate) const MAX_TREE_ROWS: usize = 64;

/// Each row's parent. Without a list, it is the row before.
#[derive(Clone, Copy)]
pub(crate) struct Lineage<'a>(&'a [u32]);

/// One step of a recurrence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Visit {
    pub row: usize,
    /// The state first goes back to the one before the segment.
    pub restarts: bool,
    /// The row gives its output, and leaves the state as it is.
    pub is_leaf: bool,
    /// The row has given its output before, and is only on the way to another.
    pub is_repeat: bool,
}

impl Visit {
    fn of(row: usize) -> Self {
        Self { row, restarts: false, is_leaf: false, is_repeat: false }
    }
}

impl Lineage<'_> {
    pub fn is_tree(self) -> bool {
        !self.0.is_empty()
    }

    /// Whatever the list holds, a parent comes before its child.
    pub fn parent(self, row: usize) -> Option<usize> {
        row.checked_sub(1).map(|before| self.0.get(row).map_or(before, |&parent| before.min(parent as usize)))
    }

    /// The rows from the first to this one. A row's index in the list is its depth.
    pub fn path(self, row: usize) -> SmallVec<[usize; 16]> {
        let mut path: SmallVec<_> = std::iter::successors(Some(row), |&row| self.parent(row)).collect();
        path.reverse();
        path
    }

    pub fn depth(self, row: usize) -> usize {
        if self.is_tree() { std::iter::successors(self.parent(row), |&row| self.parent(row)).count() } else { row }
    }

    /// Depth first, with a single state. A node's leaves come straight after it; for a second child that is no leaf,
    /// the state is built again from the start.
    fn walk(self) -> Vec<Visit> {
        let rows = self.0.len();
        let mut children = vec![SmallVec::<[usize; 4]>::new(); rows];
        (0..rows).for_each(|row| self.parent(row).into_iter().for_each(|parent| children[parent].push(row)));
        let (mut visits, mut due, mut reached) = (Vec::new(), vec![0], None);
        while let Some(row) = due.pop() {
            if let Some(parent) = self.parent(row).filter(|&parent| Some(parent) != reached) {
                let again = |row| Visit { restarts: row == 0, is_repeat: true, ..Visit::of(row) };
                visits.extend(self.path(parent).into_iter().map(again));
            }
            visits.push(Visit::of(row));
            reached = Some(row);
            let is_leaf = |child: &usize| children[*child].is_empty();
            let own = children[row].iter().copied();
            visits.extend(own.clone().filter(is_leaf).map(|leaf| Visit { is_leaf: true, ..Visit::of(leaf) }));
            due.extend(own.rev().filter(|child| !is_leaf(child)));
        }
        visits
    }
}

impl Pass {
    pub fn lineage(&self, segment: &Segment) -> Lineage<'_> {
        Lineage(self.words(segment.parents))
    }

    /// The rows of an earlier pass that a segment keeps.
    pub fn kept_rows(&self, segment: &Segment) -> impl Iterator<Item = usize> {
        let path = self.words(segment.path);
        (0..segment.rows as usize).map(|index| path.get(index).map_or(index, |&row| row as usize))
    }

    /// One past the last row that a segment has or keeps.
    pub fn reach(&self, segment: &Segment) -> usize {
        self.words(segment.path).iter().map(|&row| row as usize + 1).fold(segment.rows as usize, usize::max)
    }

    pub fn walk(&self, segment: &Segment) -> Vec<Visit> {
        let lineage = self.lineage(segment);
        if lineage.is_tree() { lineage.walk() } else { self.kept_rows(segment).map(Visit::of).collect() }
    }

    /// Whether a segment's parents and path are in the words, and of its length.
    pub fn has_sound_lineage(&self, segment: &Segment) -> bool {
        let Segment { rows, parents, path, .. } = *segment;
        let is_sound = |list: super::Span| {
            list.range().end <= self.words.len()
                && (list.len == 0 || list.len == rows && rows as usize <= MAX_TREE_ROWS)
        };
        is_sound(parents)
            && is_sound(path)
            && (parents.len == 0 || path.len == 0)
            && self.words(path).iter().all(|&row| (row as usize) < MAX_TREE_ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_second_branch_with_children_costs_extra_steps() {
        let show = |visit: &Visit| {
            let marks = [(visit.restarts, "^"), (visit.is_repeat, "'"), (visit.is_leaf, ".")];
            format!("{}{}", visit.row, marks.map(|(is_set, mark)| if is_set { mark } else { "" }).concat())
        };
        let walk = |parents: &[u32]| Lineage(parents).walk().iter().map(show).collect::<Vec<_>>().join(" ");
        assert_eq!(walk(&[0, 0, 1, 2, 0, 1]), "0 4. 1 5. 2 3.");
        assert_eq!(walk(&[0, 0, 1, 2, 1, 4]), "0 1 2 3. 0^' 1' 4 5.");
    }
}
