//! The built-in pair at published sizes.

use super::*;

fn pair(shape: &str, vocabulary: Option<usize>) -> Result<(TargetWeights, DrafterWeights)> {
    let source = Source::grown(shape, vocabulary);
    let target = open_target(&source, &quiet)?;
    open_drafter(&source, &target, &quiet).and_then(Opened::drafter).map(|drafter| (target, drafter))
}

#[test]
fn the_built_in_model_is_the_fixture() {
    assert_eq!(digest(&open_target(&Source::DEMO, &quiet).unwrap()), digest(&target(fixture("pair/target"))));
}

#[test]
fn every_shape_has_its_published_parameter_count() {
    for (shape, tenths_of_billions) in
        [("0.8b", 7), ("4b", 42), ("9b", 89), ("27b", 268), ("35b-a3b-full", 346), ("35b-a3b", 77)]
    {
        let (target, drafter) = pair(shape, None).unwrap();
        let count: u64 = target.matrices().iter().map(|matrix| matrix.rows as u64 * matrix.cols as u64).sum();
        assert_eq!((count / 100_000_000, drafter.taps.len()), (tenths_of_billions, 5), "{shape}");
    }
}

#[test]
fn a_grown_matrix_computes_what_the_small_one_does() {
    let (grown, grown_drafter) = pair("0.8b", Some(1024)).unwrap();
    let (small, small_drafter) = (target(fixture("pair/target")), drafter(fixture("pair/dflash")));
    let ffn = |model: &TargetWeights, layer: usize| match &model.layers[layer].ffn {
        FfnWeights::Dense(ffn) => [ffn.up.clone(), ffn.down.clone()],
        FfnWeights::Experts(_) => panic!("it has experts"),
    };
    let product = |matrix: &Matrix| -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().enumerate().map(|(col, weight)| weight * ((col % 256) as f32).sin()).sum();
        values(matrix).chunks(matrix.cols).map(dot).collect()
    };
    let ([up, down], [small_up, small_down]) = (ffn(&grown, 0), ffn(&small, 0));
    for (grown, small, dtype, limit) in [
        (&up, &small_up, DType::Q4_K, 0.1),
        (&down, &small_down, DType::Q6_K, 0.03),
        (
            &grown_drafter.layers[0].ffn.dense().unwrap().up,
            &small_drafter.layers[0].ffn.dense().unwrap().up,
            DType::Q8_0,
            0.01,
        ),
    ] {
        let pairs = product(grown).into_iter().zip(product(small).into_iter().cycle());
        let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (a, b)| (error + (a - b) * (a - b), size + b * b));
        assert!(grown.dtype == dtype && (error / size).sqrt() < limit, "{dtype}: {}", (error / size).sqrt());
    }
    assert!(values(&ffn(&grown, 8)[1]).iter().all(|&value| value == 0.0), "added layers write zeros");
}

#[test]
fn other_sizes_are_refused() {
    let shapes = "0.8b, 4b, 9b, 27b, 35b-a3b, 35b-a3b-full";
    assert_eq!(cause("demo-70b", pair("70b", None)), format!("the demo grows only to the shapes {shapes}"));
    assert_eq!(cause("demo-4b", pair("4b", Some(100))), "the vocabulary must be from 768 to 4194304");
}
