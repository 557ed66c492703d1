//! The symbols that skeletons are made of: kinds of characters, and single bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use llguidance::HashMap;
use regex_syntax::hir::{Class, ClassUnicode, HirKind};

const ASCII_KINDS: [RangeInclusive<u8>; 3] = [b'a'..=b'z', b'A'..=b'Z', b'0'..=b'9'];
/// Characters beyond ASCII are of one kind if the same of these hold them.
const WIDE_CLASSES: [&str; 7] = [r"\w", r"\d", r"\s", r"\p{L}", r"(?i)\p{L}", "(?i)k", "(?i)s"];
/// One of these turns the start of a character into the first character that starts so.
const LEAST_ENDINGS: [&[u8]; 6] = [b"", b"\x80", b"\x80\x80", b"\x80\x80\x80", b"\xa0\x80", b"\x90\x80\x80"];

/// Whether a grammar with this text surely treats the characters of each kind beyond ASCII alike. It does if it is
/// written in ASCII, and names nothing beyond that but [`WIDE_CLASSES`].
pub(super) fn keeps_wide_kinds(source: &str) -> bool {
    let may_name_more = |escape: &str| match escape.as_bytes() {
        [b'x', b'0'..=b'7', ..] | [b'p' | b'P', b'{', b'L', b'}', ..] => false,
        escape => matches!(escape, [b'x' | b'u' | b'U' | b'p' | b'P', ..]),
    };
    source.is_ascii() && !source.contains("allow_invalid_utf8") && !source.split('\\').skip(1).any(may_name_more)
}

pub(super) enum Symbol {
    /// Any of these letters or digits.
    Ascii(RangeInclusive<u8>),
    Byte(u8),
    /// A character beyond ASCII, or the start of one, that stands for all of its kind.
    Wide(Vec<u8>),
}

impl Symbol {
    pub fn example(&self) -> &[u8] {
        match self {
            Self::Ascii(kind) => std::slice::from_ref(kind.start()),
            Self::Byte(byte) => std::slice::from_ref(byte),
            Self::Wide(bytes) => bytes,
        }
    }
}

/// Which of [`WIDE_CLASSES`] hold a character.
type WideKind = [bool; WIDE_CLASSES.len()];

/// Gives symbols their numbers. Letters come first, so that a walk that must give up on them does so at once.
pub(super) struct Alphabet {
    pub symbols: Vec<Symbol>,
    /// By the first character of each run of one kind, in UTF-8.
    runs: BTreeMap<Vec<u8>, WideKind>,
    /// By the kinds that some bytes are or may become, and whether they are a whole character.
    wide_numbers: HashMap<(BTreeSet<WideKind>, bool), u16>,
}

impl Alphabet {
    pub fn new() -> Self {
        let classes = WIDE_CLASSES.map(|pattern| match regex_syntax::parse(pattern).map(|parsed| parsed.into_kind()) {
            Ok(HirKind::Class(Class::Unicode(class))) => class,
            _ => unreachable!("{pattern} is a class"),
        });
        let ranges = classes.iter().flat_map(|class| class.iter());
        let starts = ranges.flat_map(|range| [Some(range.start()), (range.end()..=char::MAX).nth(1)]).flatten();
        let run = |start: char| {
            let holds = |class: &ClassUnicode| {
                let ranges = class.ranges();
                ranges.get(ranges.partition_point(|it| it.end() < start)).is_some_and(|it| it.start() <= start)
            };
            (start.to_string().into_bytes(), classes.each_ref().map(holds))
        };
        let symbols = ASCII_KINDS.into_iter().map(Symbol::Ascii).chain((0..=u8::MAX).map(Symbol::Byte)).collect();
        Self { symbols, runs: starts.map(run).collect(), wide_numbers: HashMap::default() }
    }

    /// The numbers of a token's symbols.
    pub fn skeleton(&mut self, token: &[u8]) -> Vec<u16> {
        let (mut skeleton, mut chunks) = (Vec::new(), token.utf8_chunks().peekable());
        while let Some(chunk) = chunks.next() {
            for character in chunk.valid().chars() {
                skeleton.extend(match character.encode_utf8(&mut [0; 4]).as_bytes() {
                    &[byte] => Some(ascii_number(byte)),
                    bytes => self.wide_number(bytes),
                });
            }
            let is_cut_off = chunks.peek().is_none() && !chunk.invalid().is_empty();
            match is_cut_off.then(|| self.wide_number(chunk.invalid())).flatten() {
                Some(number) => skeleton.push(number),
                None => skeleton.extend(chunk.invalid().iter().copied().map(byte_number)),
            }
        }
        skeleton
    }

    /// `None` unless the bytes are a character or the start of one.
    fn wide_number(&mut self, bytes: &[u8]) -> Option<u16> {
        let first = LEAST_ENDINGS.iter().map(|end| [bytes, end].concat()).find(|it| str::from_utf8(it).is_ok())?;
        let later = self.runs.range(first.clone()..).take_while(|(start, _)| start.starts_with(bytes));
        let kinds = self.runs.range(..=first.clone()).next_back().into_iter().chain(later).map(|(_, &kind)| kind);
        Some(*self.wide_numbers.entry((kinds.collect(), first == bytes)).or_insert_with(|| {
            self.symbols.push(Symbol::Wide(bytes.into()));
            self.symbols.len() as u16 - 1
        }))
    }
}

fn byte_number(byte: u8) -> u16 {
    ASCII_KINDS.len() as u16 + u16::from(byte)
}

fn ascii_number(byte: u8) -> u16 {
    ASCII_KINDS.iter().position(|kind| kind.contains(&byte)).map_or(byte_number(byte), |kind| kind as u16)
}
