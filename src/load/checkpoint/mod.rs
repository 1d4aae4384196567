//! Matrices from a `VarBuilder`, in each way that checkpoints store them.

mod fp8;
mod mxfp4;

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use self::fp8::{Stored, looks_like_fp8};
use super::within;
use crate::format::Format;
use crate::spec::{FLOAT_TYPES, checked_shape, share_storage};
use crate::tensors::{copy, view};
use crate::weights::{ExpertWeights, WeightsWriter, with_bytes};

/// What a `VarMap` fills a new matrix with: transformers' default.
pub(super) const RANDOM: Init = Init::Randn { mean: 0.0, stdev: 0.02 };

/// How a checkpoint's matrices are quantised. Any of them may still be plain floats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    Floats,
    /// E4M3, with a factor in `NAME_scale_inv` for each block of this size.
    Fp8 {
        rows: usize,
        columns: usize,
    },
    /// gpt-oss's `NAME_blocks` and `NAME_scales`.
    Mxfp4,
}

/// Which outputs of a stored matrix make up a projection.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Whole,
    /// The first or the second half.
    Half(usize),
    /// The even or the odd ones.
    Alternate(usize),
}

impl Part {
    /// A view of these entries along `dim`.
    pub fn of(self, tensor: &Tensor, dim: usize) -> Result<Tensor> {
        let half = tensor.dim(dim)? / 2;
        match self {
            Self::Whole => Ok(tensor.clone()),
            Self::Half(index) => tensor.narrow(dim, index * half, half),
            Self::Alternate(index) => view::every_other(tensor, dim, index),
        }
    }

    /// The projection `[.., N, K]` within `stored`.
    fn matrices(self, stored: &Tensor, transposed: bool) -> Result<Tensor> {
        match transposed {
            true => self.of(stored, stored.rank() - 1)?.t(),
            false => self.of(stored, stored.rank() - 2),
        }
    }
}

/// The tensors under one prefix.
#[derive(Clone)]
pub(super) struct Checkpoint<'a> {
    vb: VarBuilder<'a>,
    encoding: Encoding,
    /// What matrices are rounded to; `None` for the `VarBuilder`'s type.
    format: Option<Format>,
    /// `VarBuilder::zeros` claims to have every name, so asking it tells nothing.
    claims_any_name: bool,
}

impl<'a> Checkpoint<'a> {
    pub fn new(vb: VarBuilder<'a>, encoding: Encoding, format: Option<Format>) -> Self {
        let claims_any_name = vb.contains_tensor("no such tensor");
        Self { vb, encoding, format, claims_any_name }
    }

    /// The module that holds this one.
    pub fn parent(&self) -> Self {
        let vb = match self.vb.prefix().rsplit_once('.') {
            Some((parent, _)) => self.vb.set_prefix(parent),
            None => self.vb.root(),
        };
        Self { vb, ..*self }
    }

    /// The same tensors, to be read without rounding to a format.
    pub fn unrounded(&self) -> Self {
        Self { format: None, ..self.clone() }
    }

    /// The same tensors, read as BF16 if they are about to be quantised and `sample` holds only
    /// BF16 values. A `VarBuilder` in F32 would widen a whole stack, and so triple its memory.
    pub fn unwidened(&self, sample: &str, dims: &[usize]) -> Result<Self> {
        let is_quantised = self.format.is_some_and(|format| format.dtype().is_none());
        let is_widened = self.encoding == Encoding::Floats && self.vb.dtype() == DType::F32;
        if !(is_quantised && is_widened && self.has(sample)) {
            return Ok(self.clone());
        }
        let sample = self.get(sample, dims, RANDOM, DType::F32, &Device::Cpu)?;
        let bits = with_bytes(&sample.to_dtype(DType::F32)?, |bytes| {
            bytemuck::cast_slice::<u8, u32>(bytes).iter().fold(0, |bits, value| bits | value)
        })?;
        let dtype = if bits != 0 && bits.trailing_zeros() >= 16 { DType::BF16 } else { DType::F32 };
        Ok(Self { vb: self.vb.to_dtype(dtype), ..*self })
    }

    pub fn has(&self, name: &str) -> bool {
        !self.claims_any_name && self.vb.contains_tensor(name)
    }

    pub fn path(&self, name: &str) -> String {
        self.vb.pp(name).prefix()
    }

    fn get(
        &self,
        name: &str,
        dims: &[usize],
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let path = self.path(name);
        let vb = self.vb.clone().set_device(device.clone());
        let shape = checked_shape(&path, dims)?;
        within(&path, vb.get_with_hints_dtype(&shape, name, init, dtype))
    }

    /// The tensor `name` itself, if the `VarBuilder` holds it on `device` in one of `dtypes`. It may
    /// then share a variable's storage, even if it tracks no gradient. A file gives new storage at
    /// each read, and so does a cast.
    fn held(
        &self,
        name: &str,
        dims: &[usize],
        dtypes: &[DType],
        device: &Device,
    ) -> Option<Tensor> {
        dtypes.iter().find_map(|&dtype| {
            let tensor = self.get(name, dims, RANDOM, dtype, device).ok()?;
            self.holds(name, dims, &tensor).then_some(tensor)
        })
    }

    /// Whether `tensor`, which was read as `name` with shape `dims`, is the `VarBuilder`'s own. It
    /// costs a read.
    pub fn holds(&self, name: &str, dims: &[usize], tensor: &Tensor) -> bool {
        let again = self.get(name, dims, RANDOM, tensor.dtype(), tensor.device());
        again.is_ok_and(|again| share_storage(&again, tensor))
    }

    /// `tensor`, which was read as `name`, or else the variable that the read made a copy of. A
    /// `VarMap` gives a variable as it is, but a map of tensors casts and moves it.
    fn uncopied(&self, name: &str, tensor: Tensor) -> Result<Tensor> {
        if !tensor.track_op() || tensor.is_variable() {
            return Ok(tensor);
        }
        match self.held(name, tensor.dims(), FLOAT_TYPES, tensor.device()) {
            Some(held) => Ok(held),
            None => bail!(
                "{} tracks gradients, and its copy on {:?} would miss every optimiser step: \
                 load it on its own device, without MoeConfig::quantize",
                self.path(name),
                tensor.device().location()
            ),
        }
    }

    /// A router's weight, a bias or a norm, never rounded to the `VarBuilder`'s type: in F32, or in
    /// the type that the `VarBuilder` holds it in.
    pub fn small(&self, name: &str, dims: &[usize], init: Init) -> Result<Tensor> {
        self.refuse_other_scales(name)?;
        let device = self.vb.device();
        if dims.len() == 2 && self.has(&format!("{name}_scale_inv")) {
            return self.stored(name, dims, &Device::Cpu)?.matrix(0)?.to_device(device);
        }
        let tensor = self.get(name, dims, init, DType::F32, device)?;
        if tensor.track_op() {
            return self.uncopied(name, tensor);
        }
        Ok(self.held(name, dims, &[DType::BF16, DType::F16], device).unwrap_or(tensor))
    }

    /// Whether `name` is there with this shape. It costs a read.
    pub fn has_shape(&self, name: &str, dims: &[usize]) -> bool {
        self.has(name) && self.get(name, dims, RANDOM, self.vb.dtype(), &Device::Cpu).is_ok()
    }

    /// ModelOpt may declare its quantisation outside `config.json`, so that only the scales beside
    /// `name` show it. The weights alone would be cast to plausible, wrong floats.
    fn refuse_other_scales(&self, name: &str) -> Result<()> {
        let scales =
            ["scale", "weight_scale", "weight_scale_inv"].map(|end| format!("{name}_{end}"));
        if let Some(scales) = scales.iter().find(|scales| self.has(scales)) {
            bail!(
                "found {}: this quantisation is not supported, only fp8 with {name}_scale_inv",
                self.path(scales)
            )
        }
        Ok(())
    }

    /// A matrix or a stack of them. Floats are read to `device`, and FP8 to the host.
    fn stored(&self, name: &str, dims: &[usize], device: &Device) -> Result<Stored> {
        let stack = |tensor: Tensor| if dims.len() == 2 { tensor.unsqueeze(0) } else { Ok(tensor) };
        self.refuse_other_scales(name)?;
        let factors_name = format!("{name}_scale_inv");
        match (self.encoding, self.has(&factors_name)) {
            (Encoding::Fp8 { rows, columns }, true) => {
                let mut blocks = dims.to_vec();
                blocks[dims.len() - 2] = dims[dims.len() - 2].div_ceil(rows);
                blocks[dims.len() - 1] = dims[dims.len() - 1].div_ceil(columns);
                let values = self.get(name, dims, RANDOM, DType::F8E4M3, &Device::Cpu)?;
                let factors = self.get(&factors_name, &blocks, RANDOM, DType::F32, &Device::Cpu)?;
                for (name, tensor) in [(name, &values), (&factors_name, &factors)] {
                    self.refuse_variable(name, tensor, "FP8 weights cannot be trained")?;
                }
                Ok(Stored {
                    values: stack(values)?,
                    factors: Some((stack(factors)?, rows, columns)),
                })
            }
            (_, true) => bail!(
                "found {}, but the config has no quantization_config for fp8",
                self.path(&factors_name)
            ),
            (encoding, false) => {
                let values =
                    self.uncopied(name, self.get(name, dims, RANDOM, self.vb.dtype(), device)?)?;
                if matches!(encoding, Encoding::Fp8 { .. }) && looks_like_fp8(&values)? {
                    bail!("missing tensor {}, the scale of FP8 weights", self.path(&factors_name))
                }
                Ok(Stored { values: stack(values)?, factors: None })
            }
        }
    }

    fn writer(
        &self,
        name: &str,
        format: Format,
        dims: (usize, usize, usize),
    ) -> Result<WeightsWriter> {
        format.check_row_len(&self.path(name), dims.2)?;
        WeightsWriter::new("quantizing", format, dims)
    }

    fn target_format(&self) -> Result<Format> {
        match self.format.or(Format::from_dtype(self.vb.dtype())) {
            Some(format) => Ok(format),
            None => bail!("expected a VarBuilder in F32, F16 or BF16, got {:?}", self.vb.dtype()),
        }
    }

    /// A copy of a variable would miss every optimiser step.
    fn refuse_variable(&self, name: &str, tensor: &Tensor, advice: &str) -> Result<()> {
        if tensor.track_op() {
            bail!("{} tracks gradients, which a copy of it would lose: {advice}", self.path(name))
        }
        Ok(())
    }

    /// `parts` of the tensor `name`: `[N, K]` or `[E, N, K]` as `dims` says, or, if `transposed`,
    /// that with its last two dimensions swapped.
    ///
    /// Plain floats share the tensor's storage, unless they are transposed and nothing else can:
    /// those are laid out once for the fastest kernels. A variable, or a transposed tensor that may
    /// share one's storage, gives all its parts as one stack.
    pub fn stacked(
        &self,
        name: &str,
        dims: &[usize],
        transposed: bool,
        parts: &[Part],
    ) -> Result<Vec<ExpertWeights>> {
        let format = self.target_format()?;
        let mut dims = dims.to_vec();
        let (n, k) = (dims[dims.len() - 2] / parts.len(), dims[dims.len() - 1]);
        format.check_row_len(&self.path(name), k)?;
        if transposed {
            let last = dims.len() - 1;
            dims.swap(last - 1, last);
        }
        let device = if self.format.is_some() { &Device::Cpu } else { self.vb.device() };
        let stored = self.stored(name, &dims, device)?;
        if self.format.is_none() && stored.factors.is_none() {
            let whole = Part::Whole.matrices(&stored.values, transposed)?;
            let is_strided = whole.stride()[2] != 1;
            if whole.track_op() || (is_strided && self.holds(name, &dims, &stored.values)) {
                return Ok(vec![ExpertWeights::from_tensor(&whole)?]);
            }
            let weights = |part: &Part| {
                let view = part.matrices(&stored.values, transposed)?;
                ExpertWeights::from_tensor(&if is_strided {
                    copy::contiguous(&view)?
                } else {
                    view
                })
            };
            return parts.iter().map(weights).collect();
        }
        self.refuse_variable(name, &stored.values, "load it without MoeConfig::quantize")?;
        let count = stored.values.dim(0)?;
        let writers = parts.iter().map(|_| self.writer(name, format, (count, n, k)));
        let mut writers = writers.collect::<Result<Vec<_>>>()?;
        for expert in 0..count {
            let matrix = stored.matrix(expert)?;
            for (writer, part) in writers.iter_mut().zip(parts) {
                let matrix = part.matrices(&matrix, transposed)?;
                within(self.path(name), write(writer, format, expert, &matrix))?;
            }
        }
        writers.into_iter().map(|writer| writer.finish(self.vb.device())).collect()
    }

    /// The matrices `experts.{id}.{projection}.weight` `[N, K]`, with their biases if they have any.
    pub fn per_expert(
        &self,
        projection: &str,
        ids: &Range<usize>,
        (n, k): (usize, usize),
    ) -> Result<ExpertWeights> {
        let (format, count) = (self.target_format()?, ids.len());
        let name =
            |index: usize, leaf: &str| format!("experts.{}.{projection}.{leaf}", ids.start + index);
        let advice = "stack the experts as experts.gate_up_proj and experts.down_proj, or load them from plain tensors";
        let read = |expert: usize| {
            let name = name(expert, "weight");
            let stored = self.stored(&name, &[n, k], &Device::Cpu)?;
            self.refuse_variable(&name, &stored.values, advice)?;
            stored.matrix(0)
        };
        // The checkpoint vouches for the config's sizes before anything that large is allocated.
        if let Some(name) = (0..count).map(|e| name(e, "weight")).find(|name| !self.has(name)) {
            bail!("missing tensor {}", self.path(&name))
        }
        let mut first = Some(read(0)?);
        let mut writer = self.writer(&name(0, "weight"), format, (count, n, k))?;
        for expert in 0..count {
            let matrix = first.take().map_or_else(|| read(expert), Ok)?;
            within(
                self.path(&name(expert, "weight")),
                write(&mut writer, format, expert, &matrix),
            )?;
        }
        let weights = writer.finish(self.vb.device())?;
        if !self.has(&name(0, "bias")) {
            return Ok(weights);
        }
        let biases = (0..count).map(|expert| {
            let name = name(expert, "bias");
            let bias = self.small(&name, &[n], Init::Const(0.0))?;
            self.refuse_variable(&name, &bias, advice)?;
            copy::to_dtype(&bias, DType::F32)
        });
        weights.bias(&Tensor::stack(&biases.collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// The weight `[N, K]` of the `Linear` `name`, as a stack of one.
    pub fn unbiased(&self, name: &str, n: usize, k: usize) -> Result<ExpertWeights> {
        Ok(self.stacked(&format!("{name}.weight"), &[n, k], false, &[Part::Whole])?.remove(0))
    }

    /// The same, with its bias if it has one or `needs_bias`.
    pub fn linear(
        &self,
        name: &str,
        n: usize,
        k: usize,
        needs_bias: bool,
    ) -> Result<ExpertWeights> {
        let (weights, bias) = (self.unbiased(name, n, k)?, format!("{name}.bias"));
        match needs_bias || self.has(&bias) {
            true => weights.bias(&self.small(&bias, &[n], Init::Const(0.0))?.unsqueeze(0)?),
            false => Ok(weights),
        }
    }
}

/// Copies `matrix` if it is in `format` already, and rounds it otherwise.
fn write(writer: &mut WeightsWriter, format: Format, expert: usize, matrix: &Tensor) -> Result<()> {
    if format.dtype() == Some(matrix.dtype()) {
        return with_bytes(matrix, |bytes| writer.write_bytes(expert, bytes))?;
    }
    writer.write_floats(expert, matrix)
}
