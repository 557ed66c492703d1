//! The names in a cache folder. Nothing whose name is of another form is ever read, counted or deleted.

use std::fmt;

use sha2::{Digest, Sha256};

use crate::backend::PAGE;
use crate::model::{Block, Entry, unnamed_rows};

/// A subfolder: one scope's blocks of one setup, or its lessons of one vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Partition {
    pub scope: u128,
    pub key: u128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Content {
    Block(Entry),
    Lesson,
    /// A file that is being written, or whose writer was killed.
    Unfinished,
}

const EXTENSIONS: [(Content, &str); 5] = [
    (Content::Block(Entry::Page), "page"),
    (Content::Block(Entry::WindowPage), "window"),
    (Content::Block(Entry::State), "state"),
    (Content::Lesson, "lesson"),
    (Content::Unfinished, "part"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileName {
    /// The tokens up to a block's end, or in a lesson.
    pub tokens: usize,
    pub digest: u128,
    pub content: Content,
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}-{:032x}", self.scope, self.key)
    }
}

impl Partition {
    pub fn parse(text: &str) -> Option<Self> {
        let (scope, key) = text.split_once('-')?;
        let [scope, key] = [scope, key].map(|digits| u128::from_str_radix(digits, 16).ok());
        Some(Self { scope: scope?, key: key? }).filter(|partition| partition.to_string() == text)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (_, extension) = EXTENSIONS.iter().find(|(content, _)| *content == self.content).ok_or(fmt::Error)?;
        write!(f, "{}-{:032x}.{extension}", self.tokens, self.digest)
    }
}

impl FileName {
    pub fn parse(text: &str) -> Option<Self> {
        let (tokens, (digest, extension)) = text.split_once('-').and_then(|(a, b)| Some((a, b.split_once('.')?)))?;
        let &(content, _) = EXTENSIONS.iter().find(|(_, known)| *known == extension)?;
        let name = Self { tokens: tokens.parse().ok()?, digest: u128::from_str_radix(digest, 16).ok()?, content };
        (name.to_string() == text).then_some(name)
    }
}

/// Names the blocks of a text by all tokens up to their ends, so that texts with one start share those files.
pub(super) struct BlockNames {
    tokens: Vec<u32>,
    /// The hash as it stands at the start of each page.
    starts: Vec<Sha256>,
}

impl BlockNames {
    pub fn of(tokens: Vec<u32>) -> Self {
        let after = |hash: &mut Sha256, page: &[u32]| Some(std::mem::replace(hash, extended(hash, page)));
        Self { starts: tokens.chunks(PAGE).scan(Sha256::new(), after).collect(), tokens }
    }

    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    pub fn name(&self, Block { entry, end }: Block) -> FileName {
        let page = (end - 1) / PAGE;
        // A block that ends just after the start of an image takes in as many of its rows as tell which it is.
        let named = (end..self.tokens.len()).find(|&at| unnamed_rows(&self.tokens[..at]) == 0);
        let tokens = &self.tokens[page * PAGE..named.unwrap_or(self.tokens.len())];
        let digest: [u8; 32] = extended(&self.starts[page], tokens).finalize().into();
        FileName { tokens: end, digest: u128::from_be_bytes(digest.as_chunks().0[0]), content: Content::Block(entry) }
    }

    /// The block of this text that a file holds, if it holds one.
    pub fn block(&self, name: FileName) -> Option<Block> {
        let Content::Block(entry) = name.content else { return None };
        let block = (1..=self.tokens.len()).contains(&name.tokens).then_some(Block { entry, end: name.tokens })?;
        (self.name(block) == name).then_some(block)
    }
}

fn extended(hash: &Sha256, tokens: &[u32]) -> Sha256 {
    tokens.iter().fold(hash.clone(), |hash, token| hash.chain_update(token.to_le_bytes()))
}
