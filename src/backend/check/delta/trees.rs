//! Every row of a tree has the bits of its path run as a chain, and replaying a path leaves that chain's state.

use super::*;
use crate::backend::MAX_TREE_ROWS;
use crate::backend::check::random::RandomTree;

/// The entries of the state: as it is before the tree, and after a path run as a chain or replayed.
const BEFORE: usize = 0;
const CHAIN: usize = 1;
const REPLAYED: usize = 2;

pub fn trees(rig: &mut Rig) -> Result<()> {
    for &shape in rig.depth.take(1, &SHAPES[..3]) {
        let layer = Layer::new(rig, shape, 5 + MAX_TREE_ROWS)?;
        for &(history, rows, forks) in rig.depth.take(1, &[(5, 13, 4), (0, MAX_TREE_ROWS, 6), (1, 40, 20)]) {
            layer.run(rig, &[piece(BEFORE, 0, history.max(1))], false)?;
            let tree = rig.random.tree(rows, forks);
            rig.step(&format!("at {history}, the tree {:?}", tree.parents), |rig| check(rig, &layer, history, &tree))?;
        }
    }
    Ok(())
}

fn check(rig: &mut Rig, layer: &Layer, history: usize, tree: &RandomTree) -> Result<()> {
    let (rows, width) = (tree.parents.len(), layer.shape.value_width());
    let recorded = |entry, rows| Piece { entry, position: history, rows, record: Some(3) };
    let (pieces, parents) =
        ([piece(3, 0, 2), recorded(BEFORE, rows)], rig.pass.add_words(tree.parents.iter().copied()));
    let batch = rig.batch([pieces[0].segment(), Segment { parents, ..pieces[1].segment() }]);
    let whole = layer.run_batch(rig, batch, &positions(&pieces), false)?.values;
    for path in tree.paths() {
        rig.step(&format!("the path {path:?}"), |rig| {
            [CHAIN, REPLAYED].into_iter().for_each(|entry| layer.copy(rig, BEFORE, entry));
            let kept = rig.pass.add_words(path.iter().map(|&row| row as u32));
            let batch = rig.batch([Segment { path: kept, ..recorded(REPLAYED, path.len()).segment() }]);
            rig.pass.push(Op::DeltaReplay { state: layer.state(), batch });

            let batch = rig.batch([piece(CHAIN, history, path.len()).segment()]);
            let chain =
                layer.run_batch(rig, batch, &Vec::from_iter(path.iter().map(|row| history + row)), false)?.values;
            same_bits(
                &format!("{} against a chain", rig.case),
                &pick(&whole[2 * width..], width, &path),
                &chain,
                width,
            )?;
            let entries = layer.entries(rig)?;
            layer.same_state(rig, "DeltaReplay against a chain", &entries[REPLAYED], &entries[CHAIN])
        })?;
    }
    Ok(())
}
