//! What the reader takes from a target's files, under the names and in the forms that GGUF has for it.
//!
//! The reader knows each tensor's name in both formats, so reading with an open ledger is all the mapping that writing
//! a GGUF file needs.

use std::cell::RefCell;
use std::rc::Rc;

use super::scope::Names;
use super::{Matrix, Projection};

/// Clones share their entries. The default is closed, and ignores what it is told.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    entries: Option<Rc<RefCell<Vec<Entry>>>>,
    prefixes: [String; 2],
}

/// One tensor of a GGUF file.
pub(super) struct Entry {
    pub name: String,
    /// A single matrix's name in a Hugging Face folder, without the prefix of the trunk.
    pub name_in_trunk: Option<String>,
    /// Outermost first.
    pub shape: Vec<usize>,
    /// In the order of the files that were read.
    pub content: Content,
    pub order: Option<Order>,
}

pub(super) enum Content {
    Values(Vec<f32>),
    /// One matrix, or that of each expert.
    Matrices(Vec<Matrix>),
}

/// For each row or column of a tensor in GGUF, the one that it is in a Hugging Face folder.
#[derive(Clone)]
pub(super) enum Order {
    Rows(Vec<usize>),
    Columns(Vec<usize>),
}

impl Ledger {
    pub fn open() -> Self {
        Self { entries: Some(Rc::default()), ..Self::default() }
    }

    /// The same ledger, for tensors with these prefixes.
    pub fn under(&self, prefixes: [String; 2]) -> Self {
        Self { entries: self.entries.clone(), prefixes }
    }

    pub fn into_entries(self) -> Vec<Entry> {
        self.entries.map(|entries| entries.take()).unwrap_or_default()
    }

    fn enter(&self, name: &str, alias: Option<&str>, shape: &[usize], content: impl FnOnce() -> Content) {
        let Some(entries) = &self.entries else { return };
        entries.borrow_mut().push(Entry {
            name: format!("{}{name}", self.prefixes[1]),
            name_in_trunk: alias.map(|alias| format!("{}{alias}", self.prefixes[0])),
            shape: shape.into(),
            content: content(),
            order: None,
        });
    }

    pub fn values(&self, name: &str, shape: &[usize], values: &[f32]) {
        self.enter(name, None, shape, || Content::Values(values.into()));
    }

    pub fn matrix(&self, [alias, name]: Names, matrix: &Matrix) {
        self.enter(name, Some(alias), &[matrix.rows, matrix.cols], || Content::Matrices(vec![matrix.clone()]));
    }

    pub fn stack(&self, name: &str, stack: &[Matrix]) {
        self.enter(name, None, &[stack.len(), stack[0].rows, stack[0].cols], || Content::Matrices(stack.into()));
    }

    pub fn projection(&self, module: Names, Projection { matrix, bias }: &Projection) {
        let [alias, name] = module.map(|module| format!("{module}.weight"));
        self.matrix([&alias, &name], matrix);
        bias.iter().for_each(|bias| self.values(&format!("{}.bias", module[1]), &[bias.len()], bias));
    }

    /// Says how the formats differ in the order of a tensor, if that has been entered.
    pub fn reorder(&self, name: &str, order: impl FnOnce() -> Order) {
        let Some(entries) = &self.entries else { return };
        let name = format!("{}{name}", self.prefixes[1]);
        if let Some(entry) = entries.borrow_mut().iter_mut().rfind(|entry| entry.name == name) {
            entry.order = Some(order());
        }
    }
}

impl Entry {
    /// Brings content from a Hugging Face folder into GGUF's order.
    pub fn apply_order(&mut self) {
        match (self.order.take(), &mut self.content) {
            (None, _) => {}
            (Some(Order::Rows(order) | Order::Columns(order)), Content::Values(values)) => {
                let width = values.len() / order.len();
                *values = order.iter().flat_map(|row| &values[row * width..][..width]).copied().collect();
            }
            (Some(Order::Rows(order)), Content::Matrices(stack)) => {
                let runs: Vec<_> = order.iter().map(|&row| row..row + 1).collect();
                stack.iter_mut().for_each(|matrix| *matrix = matrix.gather_rows(runs.clone()));
            }
            (Some(Order::Columns(order)), Content::Matrices(stack)) => {
                stack.iter_mut().for_each(|matrix| *matrix = matrix.gather_columns(order.clone()));
            }
        }
    }
}
