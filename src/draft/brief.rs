//! What the proposers are told of a request, besides its tokens.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use sha2::{Digest, Sha256};

use crate::text::Chat;

#[derive(Clone, Default)]
pub(crate) struct Brief {
    /// `None` for a request without the prefix cache, which shares nothing with others.
    pub scope: Option<Scope>,
    /// Otherwise its length is fixed, and its rounds must not depend on what the proposers happen to remember.
    pub is_auto: bool,
    /// Whether it drafts from earlier requests of its scope, and later ones from it.
    pub recalls: bool,
    /// What the client expects the reply to be.
    pub prediction: Option<Arc<[u32]>>,
    /// The conversation, if the prompt was made from one, and whether the prompt has opened the reply's reasoning.
    pub chat: Option<(Arc<Chat>, bool)>,
    /// How many of the prompt's last tokens are the reply's own, from before a pause.
    pub written: usize,
}

impl Brief {
    /// The scope whose tables it reads and feeds.
    pub(super) fn learning_scope(&self) -> Option<Scope> {
        self.scope.filter(|_| self.recalls)
    }
}

/// A scope of the prefix cache. Speed and rounds reveal what a table holds, so all that is learnt stays within one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    /// The start of the salt's SHA-256, which names the scope on disk. A salt may hold an API key.
    pub digest: u128,
    /// A hash of that under a secret key, so nobody can choose a salt whose keys in a table collide with another's.
    seed: u64,
}

impl Scope {
    pub fn of(salt: Option<&str>) -> Self {
        let digest: [u8; 32] = Sha256::digest(salt.map_or(String::new(), |salt| format!(":{salt}"))).into();
        Self::with_digest(u128::from_be_bytes(digest.as_chunks().0[0]))
    }

    pub fn with_digest(digest: u128) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { digest, seed: KEY.hash_one(digest) }
    }

    /// A key for these tokens within the scope.
    pub(super) fn hash(self, tokens: &[u32]) -> u64 {
        tokens.iter().fold(self.seed, |hash, &token| {
            let mixed = (hash ^ (u64::from(token) + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ (mixed >> 32)
        })
    }
}
