//! Whether the delta net's recurrence applies the gated norm itself.

use super::{BLOCK_ROWS, Candidates, Recurrence, Tuning};
use crate::backend::vulkan::kernel::{Kernel, Variant};

/// The rows that wait in shared memory where a workgroup has a whole head. More would cost it too many registers.
const WHOLE_HEAD_ROWS: usize = 4;

impl Tuning {
    /// Taking the norm saves a barrier, but leaves one workgroup for a head, which a prefill cannot afford.
    pub(super) fn delta_candidates(&self, Recurrence { shape, rows }: Recurrence) -> Candidates {
        let (head_dim, teams) = (shape.head_dim, shape.head_dim / 32);
        let invocations = head_dim * teams;
        // The staged inputs and results, and for each invocation two vectors that it exchanges and three words.
        let shared_bytes = WHOLE_HEAD_ROWS * (16 * head_dim + 32) + 44 * invocations;
        let fits = invocations <= self.invocations && shared_bytes <= self.shared_memory;
        let with_norm = (!self.software && rows <= BLOCK_ROWS && fits)
            .then(|| Variant::new(Kernel::DeltaRecurrence, &[head_dim, teams, WHOLE_HEAD_ROWS, head_dim, 1], 1));
        with_norm.into_iter().chain([self.recurrence(head_dim)]).collect()
    }

    /// A workgroup takes 32 columns of a head, and leaves the norm.
    pub fn recurrence(&self, head_dim: usize) -> Variant {
        let (teams, staged_rows) = if self.software { (1, 1) } else { (head_dim / 32, 8) };
        Variant::new(Kernel::DeltaRecurrence, &[head_dim, teams, staged_rows, 32], 1)
    }
}
