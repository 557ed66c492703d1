//! A checkpoint's tensors by name. Each is taken once, with its shape checked, and none may be left over.

use std::collections::BTreeMap;

use super::{Bytes, DType, FP8_BLOCK, Matrix, dequantize, limits};
use crate::error::{Error, Result, ensure, error};

#[derive(Clone)]
pub(super) struct Tensor {
    /// Outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    /// The type and all the data.
    pub content: Result<(DType, Bytes), OtherType>,
}

impl Tensor {
    pub fn data(&self) -> &Bytes {
        self.content.as_ref().map_or_else(|other| &other.data, |(_, data)| data)
    }
}

/// A type that weights cannot have.
#[derive(Clone)]
pub(super) struct OtherType {
    pub name: String,
    /// The data is empty if the type's size is not known.
    pub data: Bytes,
}

impl OtherType {
    /// The bytes of an element, for the types that ids may have.
    pub fn integer_bytes(name: &str) -> Option<usize> {
        [("I32", 4), ("I64", 8)].into_iter().find_map(|(known, bytes)| (known == name).then_some(bytes))
    }
}

impl std::fmt::Debug for OtherType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
impl From<&str> for OtherType {
    fn from(name: &str) -> Self {
        Self { name: name.into(), data: vec![0].into() }
    }
}

#[derive(Clone, Default)]
pub(super) struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
    pub fn insert(&mut self, name: String, tensor: Tensor) -> Result<()> {
        ensure!(self.0.len() < limits::TENSORS, Load, "there are more than {} tensors", limits::TENSORS);
        ensure!(!self.contains(&name), Load, "the tensor {name} appears twice");
        self.0.insert(name, tensor);
        Ok(())
    }

    #[cfg(test)]
    pub fn into_map(self) -> BTreeMap<String, Tensor> {
        self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Adds a tensor, or replaces the one of that name.
    pub fn set(&mut self, name: &str, tensor: Tensor) {
        self.0.insert(name.into(), tensor);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn is_at_hand(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|tensor| tensor.content.as_ref().is_ok_and(|(_, data)| data.is_at_hand()))
    }

    /// The outermost dimension of a tensor.
    pub fn rows(&self, name: &str) -> Option<usize> {
        self.0.get(name)?.shape.first().copied()
    }

    /// The innermost one.
    pub fn cols(&self, name: &str) -> Option<usize> {
        self.0.get(name)?.shape.last().copied()
    }

    /// A list of whole numbers. `None` if only the file's header is at hand.
    pub fn integers(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        let tensor = self.0.remove(name).ok_or_else(|| error!(Load, "the tensor {name} is missing"))?;
        let other = tensor.content.err().filter(|_| tensor.shape.len() == 1);
        let integers = other.and_then(|other| Some((OtherType::integer_bytes(&other.name)?, other.data)));
        let (width, data) = integers.ok_or_else(|| error!(Load, "the tensor {name} is not a list of I32 or I64"))?;
        Ok(data.is_at_hand().then(|| match width {
            4 => data.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
            _ => data.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
        }))
    }

    /// Leaves out tensors that are known to play no part.
    pub fn skip(&mut self, unused: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| !unused(name));
    }

    /// Gives each tensor its `new_name`, if it has one.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) -> Result<()> {
        let mut moved = self.split_off(|name| new_name(name).is_some()).0.into_iter();
        moved.try_for_each(|(name, tensor)| self.insert(new_name(&name).unwrap_or(name), tensor))
    }

    /// Takes out the tensors of a part that is assembled by itself.
    pub fn split_off(&mut self, belongs: impl Fn(&str) -> bool) -> Self {
        Self(self.0.extract_if(.., |name, _| belongs(name)).collect())
    }

    /// Refuses any tensor that was not taken: it belongs to a network other than the one that would run.
    pub fn finish(self) -> Result<()> {
        let names: Vec<&str> = self.0.keys().take(3).map(String::as_str).collect();
        let more = match self.0.len() - names.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        ensure!(names.is_empty(), Unsupported, "it has tensors that are not supported: {}{more}", names.join(", "));
        Ok(())
    }

    fn remove(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.0.remove(name).ok_or_else(|| error!(Load, "the tensor {name} is missing"))?;
        // Writers differ in whether they keep dimensions of 1.
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let (found, expected) = (&tensor.shape, squeezed(shape));
        ensure!(
            squeezed(found) == expected,
            Load,
            "the tensor {name} has the shape {found:?}, but the settings call for {expected:?}"
        );
        Ok(tensor)
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<(DType, Bytes)> {
        // A packed type has a shape of its own, so the type is the fault to name.
        let other = self.0.get(name).and_then(|tensor| tensor.content.as_ref().err());
        other.map_or(Ok(()), |kind| Err(unsupported_type(name, kind)))?;
        self.remove(name, shape)?.content.map_err(|kind| unsupported_type(name, &kind))
    }

    /// A tensor of F32, F16 or BF16, as it is stored.
    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<(DType, Bytes)> {
        let (dtype, data) = self.take(name, shape)?;
        if dtype.is_float() { Ok((dtype, data)) } else { Err(unsupported_type(name, &dtype)) }
    }

    /// A tensor of any type that has no scales apart from it, as it is stored.
    pub fn unscaled(&mut self, name: &str, shape: &[usize]) -> Result<(DType, Bytes)> {
        let (dtype, data) = self.take(name, shape)?;
        if Matrix::scale_count(dtype, 1, 1) == 0 { Ok((dtype, data)) } else { Err(unsupported_type(name, &dtype)) }
    }

    /// A tensor of U8.
    pub fn bytes(&mut self, name: &str, shape: &[usize]) -> Result<Bytes> {
        let other = self.remove(name, shape)?.content.err().filter(|other| other.name == "U8");
        other.map(|other| other.data).ok_or_else(|| error!(Load, "the tensor {name} does not have the type U8"))
    }

    /// A small tensor, as finite floats. They are zeros if only the file's header is at hand.
    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let (dtype, data) = self.take(name, shape)?;
        ensure!(dtype != DType::FP8, Load, "the tensor {name} has the type FP8, which only a matrix may have");
        let mut values = vec![0.0; shape.iter().product()];
        if data.is_at_hand() {
            dequantize::values(dtype, &data, &mut values);
        }
        ensure!(values.iter().all(|value| value.is_finite()), Load, "the tensor {name} holds NaN or infinity");
        Ok(values)
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let [matrix] = self.fused(name, [rows], cols)?;
        Ok(matrix)
    }

    /// A narrow matrix, with zeros after each row up to a multiple of 32.
    pub fn padded_matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        if cols.is_multiple_of(32) {
            return self.matrix(name, rows, cols);
        }
        Ok(Matrix::of_floats(name, cols, &self.values(name, &[rows, cols])?))
    }

    /// Matrices that are stored one below the other.
    pub fn fused<const N: usize>(&mut self, name: &str, rows: [usize; N], cols: usize) -> Result<[Matrix; N]> {
        Ok(self.stacked(name, 1, rows, cols)?.map(|mut one| one.remove(0)))
    }

    /// A tensor `[count, sum of rows, cols]`, as a list of `count` matrices for each entry of `rows`.
    pub fn stacked<const N: usize>(
        &mut self,
        name: &str,
        count: usize,
        rows: [usize; N],
        cols: usize,
    ) -> Result<[Vec<Matrix>; N]> {
        let height: usize = rows.iter().sum();
        let (dtype, data) = self.take(name, &[count, height, cols])?;
        let step = dtype.block().0.max(32);
        ensure!(cols.is_multiple_of(step), Load, "the tensor {name} has rows of {cols}, not a multiple of {step}");
        let all_scales = match dtype {
            DType::FP8 if self.has_scales_by_block(name, count) => {
                let whole_blocks = N == 1 || rows.iter().all(|rows| rows.is_multiple_of(FP8_BLOCK));
                ensure!(
                    whole_blocks,
                    Unsupported,
                    "the parts of the FP8 tensor {name} share scales, which is not supported"
                );
                let shape = [count, height.div_ceil(FP8_BLOCK), cols.div_ceil(FP8_BLOCK)];
                self.values(&checkpoint_scales(name), &shape)?
            }
            DType::FP8 | DType::NVFP4 => {
                let copies = rows.iter().map(|&rows| Matrix::scale_count(dtype, rows, cols)).sum();
                self.multipliers(name, count)?.into_iter().flat_map(|scale| vec![scale; copies]).collect()
            }
            _ => Vec::new(),
        };
        if !all_scales.is_empty() {
            // These serve activations in FP8 or FP4, which ours never are.
            for suffix in ["input_scale", "activation_scale"] {
                self.0.remove(&beside(name, suffix));
            }
        }
        let (mut lists, mut start, mut all_scales) = ([const { Vec::new() }; N], 0, all_scales.into_iter());
        for _ in 0..count {
            for (list, rows) in lists.iter_mut().zip(rows) {
                let end = start + rows * dtype.row_bytes(cols);
                let scales = all_scales.by_ref().take(Matrix::scale_count(dtype, rows, cols)).collect();
                list.push(Matrix { name: name.into(), dtype, rows, cols, data: data.slice(start..end), scales });
                start = end;
            }
        }
        Ok(lists)
    }

    /// Whether an FP8 tensor of `count` matrices has other scales than one for each.
    fn has_scales_by_block(&self, name: &str, count: usize) -> bool {
        self.0.get(&checkpoint_scales(name)).is_some_and(|scales| scales.shape.iter().product::<usize>() != count)
    }

    /// The multiplier of each whole matrix. llama.cpp's converter leaves out multipliers of 1.
    fn multipliers(&mut self, name: &str, count: usize) -> Result<Vec<f32>> {
        match [checkpoint_scales(name), beside(name, "scale")].into_iter().find(|scales| self.contains(scales)) {
            Some(scales) => self.values(&scales, &[count]),
            None => Ok(vec![1.0; count]),
        }
    }

    /// Unlike a GGUF file, a checkpoint has scales for each FP8 tensor.
    pub fn ensure_checkpoint_scales(&self) -> Result<()> {
        let fp8 = self.0.iter().filter(|(_, tensor)| matches!(tensor.content, Ok((DType::FP8, _))));
        match fp8.map(|(name, _)| checkpoint_scales(name)).find(|scales| !self.contains(scales)) {
            Some(scales) => Err(error!(Load, "the tensor {scales} is missing")),
            None => Ok(()),
        }
    }
}

fn checkpoint_scales(name: &str) -> String {
    format!("{name}_scale_inv")
}

/// The name of another tensor of the same module.
fn beside(name: &str, suffix: &str) -> String {
    format!("{}.{suffix}", name.trim_end_matches(".weight"))
}

fn unsupported_type(name: &str, kind: &dyn std::fmt::Debug) -> Error {
    error!(Unsupported, "the tensor {name} has the type {kind:?}, which is not supported")
}
