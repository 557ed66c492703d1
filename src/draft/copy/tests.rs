use super::*;

fn chain(copier: &mut Copier, context: &[u32], depth: usize) -> Vec<u32> {
    copier.draft(0, context, depth, 0).tokens().collect()
}

fn in_scope(salt: Option<&str>) -> Brief {
    Brief { scope: Some(Scope::of(salt)), recalls: true, ..Brief::default() }
}

#[test]
fn copies_after_the_longest_match_and_then_the_latest() {
    let copy = |context: &[u32], depth| chain(&mut Copier::new(1, None), context, depth);
    assert_eq!(copy(&[1, 2, 3, 4, 9, 2, 5, 1, 2], 2), [3, 4]);
    assert_eq!(copy(&[2, 3, 2, 5, 8, 2], 2), [5, 8]);
    assert_eq!(copy(&[7, 1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
    assert!(copy(&[1, 2, 3], 4).is_empty());
}

/// The paths on offer once a copy of the tokens 100 to 111 has been followed by `edit`.
fn after_edit(edit: &[u32]) -> Vec<Vec<u32>> {
    // The tokens 113 and 115 come again, where a search would find them first.
    let context: Vec<u32> = (100..140).chain([113, 1, 115, 2]).chain(100..110).collect();
    let mut copier = Copier::new(1, None);
    assert_eq!(chain(&mut copier, &context, 3), [110, 111, 112]);
    let tree = copier.draft(0, &[&context[..], &[110, 111], edit].concat(), 2, 2);
    let leaves = (0..tree.len()).filter(|&node| tree.children(Some(node)).next().is_none());
    leaves.map(|leaf| tree.path(Some(leaf))).collect()
}

#[test]
fn a_copy_resumes_at_once_after_a_small_edit() {
    assert_eq!(after_edit(&[7]), [[113, 114], [112, 113]], "one token is replaced, or added");
    assert_eq!(after_edit(&[7, 8, 9, 113])[0], [114, 115], "three tokens replace one");
    assert_eq!(after_edit(&[115])[0], [116, 117], "three tokens are left out");
}

#[test]
fn a_prediction_is_copied_from_its_start_and_not_past_its_end() {
    let mut copier = Copier::new(1, None);
    copier.begin(0, &[5, 9], &Brief { prediction: Some([5, 6, 7, 5, 8].into()), ..Brief::default() });
    assert_eq!(chain(&mut copier, &[5, 9, 5], 9), [6, 7, 5, 8]);
    assert!(chain(&mut copier, &[5, 9, 5, 6, 7, 5, 8], 9).is_empty());
}

#[test]
fn an_earlier_request_is_recalled_in_its_own_scope_only() {
    let recalled = |first: Brief, second: Brief| {
        let mut copier = Copier::new(1, None);
        copier.begin(0, &[1], &first);
        copier.end(0, &[1, 2, 3, 4, 5, 6], 0);
        copier.begin(0, &[9], &second);
        chain(&mut copier, &[9, 2, 3, 4], 4)
    };
    assert_eq!(recalled(in_scope(None), in_scope(None)), [5, 6]);
    assert_eq!(recalled(in_scope(Some("a")), in_scope(Some("a"))), [5, 6]);
    assert!(recalled(in_scope(Some("a")), in_scope(Some("b"))).is_empty());
    assert!(recalled(in_scope(None), in_scope(Some(""))).is_empty());
    assert!(recalled(Brief::default(), in_scope(None)).is_empty(), "without the cache it feeds nothing");
    assert!(recalled(in_scope(None), Brief::default()).is_empty(), "without the cache it reads nothing");
}
