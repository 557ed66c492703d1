//! Every row of a tree has the bits of its path run as a chain, and so has the row after a path that is kept.

use super::*;
use crate::backend::MAX_TREE_ROWS;
use crate::backend::check::random::RandomTree;

pub fn trees(rig: &mut Rig, format: KvFormat) -> Result<()> {
    let sliding = |window| Shape { window: Some(window), causal: true, ..DRAFTER };
    // The first crosses a page and a chunk on every backend.
    let cases =
        [(QWEN35, 1021), (sliding(100), 570), (SMALL, 2047), (LLAMA, 0), (sliding(3), 62), (LLAMA, 512), (GEMMA, 250)];
    for &(shape, history) in rig.depth.take(1, &cases) {
        let layer = Layer::new(rig, shape, format, history + MAX_TREE_ROWS + 1)?;
        (0..SEQUENCES).try_for_each(|sequence| layer.prefill(rig, sequence, history))?;
        for &(rows, forks) in rig.depth.take(1, &[(13, 4), (MAX_TREE_ROWS, 6), (40, 20)]) {
            let tree = rig.random.tree(rows, forks);
            rig.step(&format!("at {history}, the tree {:?}", tree.parents), |rig| check(rig, &layer, history, &tree))?;
        }
        layer.spare_page_is_untouched(rig)?;
    }
    Ok(())
}

/// Sequence 0 takes the tree, and sequence 1 its paths.
fn check(rig: &mut Rig, layer: &Layer, history: usize, tree: &RandomTree) -> Result<()> {
    let (rows, width) = (tree.parents.len(), layer.shape.heads * layer.shape.head_dim);
    let inputs = |rows: &[usize]| rows.iter().map(|row| history + row).collect::<Vec<_>>();
    let (all_rows, next_row) = (Vec::from_iter(0..rows), layer.len - 1);
    let tree_segment = |rig: &mut Rig| Segment {
        parents: rig.pass.add_words(tree.parents.iter().copied()),
        ..layer.segment(rig, piece(0, history, rows))
    };
    let segments = [layer.segment(rig, piece(1, history, 2)), tree_segment(rig)];
    let batch = rig.batch(segments);
    let whole = layer.store_and_attend(rig, batch, &inputs(&[&[0, 1], &all_rows[..]].concat()), false)?.values;
    for path in tree.paths() {
        rig.step(&format!("the path {path:?}"), |rig| {
            let segment = tree_segment(rig);
            let batch = rig.batch([segment]);
            layer.store(rig, batch, &inputs(&all_rows))?;
            let kept = rig.pass.add_words(path.iter().map(|&row| row as u32));
            let batch = rig.batch([Segment { rows: kept.len, path: kept, parents: Span::default(), ..segment }]);
            rig.pass.push(Op::MoveKv { cache: layer.cache, batch });

            let batch = layer.batch(rig, &[piece(1, history, path.len() + 1), piece(0, history + path.len(), 1)]);
            let got = layer.store_and_attend(rig, batch, &[inputs(&path), vec![next_row; 2]].concat(), false)?.values;
            let (chain, next) = got.split_at(path.len() * width);
            same_bits(
                &format!("{} against a chain", rig.case),
                &pick(&whole[2 * width..], width, &path),
                chain,
                width,
            )?;
            same_bits(&format!("{}, the row after MoveKv", rig.case), &next[width..], &next[..width], width)
        })?;
    }
    Ok(())
}
