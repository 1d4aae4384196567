//! A checkpoint's tensors and layers outside its MoE blocks.

use candle_core::{D, DType, Device, Result, Tensor, bail};

use super::{Checkpoint, Contents};
use crate::format::Format;
use crate::load::matrices::{Precision, read_floats, read_unpacked, read_whole};
use crate::load::packing::{self, Encoding};
use crate::load::source::{Role, Source, StoredType};
use crate::load::within;
use crate::nn::{Embedding, Linear};
use crate::weights::ExpertWeights;

impl Checkpoint {
    /// The matrix `name` `[N, K]`, or the stack `[E, N, K]`, for [`mul_mat_id`](crate::mul_mat_id).
    /// Quantised weights stay as they are stored, and floats obey [`dtype`](super::CheckpointOptions::dtype).
    /// A GGUF `.scale` with a factor for each matrix becomes their [scale](ExpertWeights::scale), and a
    /// matrix carries any LoRA adapter that it has.
    ///
    /// # Errors
    /// If it is missing, has another rank or a type that is not supported, is FP8 with no scale, or
    /// is a stack of experts that the family may store transposed.
    pub fn weights(&self, name: &str, device: &Device) -> Result<ExpertWeights> {
        within("Checkpoint::weights", self.read_weights(name, device))
    }

    fn read_weights(&self, name: &str, device: &Device) -> Result<ExpertWeights> {
        let files = self.files();
        if let Contents::Folder { config, .. } = &self.opened.contents
            && config.may_be_transposed()
            && name.contains(".experts.")
            && !name.ends_with(".weight")
            && files.dims(name).is_ok_and(|dims| dims.len() == 3)
        {
            bail!(
                "this family may store {name} as [E, K, N]: take it from moe_layer's experts, \
                 or as it lies from Checkpoint::tensor"
            )
        }
        let precision = Precision { all: None, ..self.opened.precision };
        if let Some((files, copy)) = self.lora.copy_of(name) {
            return self
                .lora
                .adapt(name, read_whole(files, (&Encoding::Floats, precision), copy, device)?);
        }
        let weights = read_whole(files, (self.encoding(), precision), name, device)?;
        let scale = self.scale(name, weights.dims().0, device)?;
        self.lora.adapt(name, scale.iter().try_fold(weights, ExpertWeights::scale)?)
    }

    /// The factors that a GGUF file has for the `count` matrices of `name`.
    fn scale(&self, name: &str, count: usize, device: &Device) -> Result<Option<Tensor>> {
        let scale = name.replace(".weight", ".scale");
        // The `.scale` of Gemma's router weighs the router's input.
        let is_own = scale != name && !scale.ends_with("ffn_gate_inp.scale");
        if !(self.gguf().is_some() && is_own && self.contains(&scale)) {
            return Ok(None);
        }
        self.files().open(&scale, &[&[count]], Role::Copied)?.floats(device).map(Some)
    }

    /// The linear layer `NAME.weight`, read as by [`weights`](Self::weights), with `NAME.bias` if there
    /// is one.
    ///
    /// # Errors
    /// As for `weights`, and if the weight is no single matrix or the bias does not fit it.
    pub fn linear(&self, name: &str, device: &Device) -> Result<Linear> {
        let read = || {
            let mut matrix = self.read_weights(&format!("{name}.weight"), device)?;
            let bias = format!("{name}.bias");
            if self.contains(&bias) {
                matrix = matrix.bias(
                    &self.read_tensor(&bias, self.opened.precision.floats, device)?.unsqueeze(0)?,
                )?;
            }
            Linear::try_from(matrix)
        };
        within(format_args!("Checkpoint::linear: {name}"), read())
    }

    /// The token embeddings `NAME.weight`, read as by [`weights`](Self::weights).
    ///
    /// # Errors
    /// As for `weights`, and if they are no single matrix.
    pub fn embedding(&self, name: &str, device: &Device) -> Result<Embedding> {
        let table = self.read_weights(&format!("{name}.weight"), device);
        within(format_args!("Checkpoint::embedding: {name}"), table.and_then(Embedding::try_from))
    }

    /// The tensor `name`, dequantised. Floats come in the chosen [`dtype`](super::CheckpointOptions::dtype);
    /// by default as they are stored, and in F32 if they are quantised or scaled. Integers keep their type.
    /// Any GGUF `.scale` beside it is applied, and any frozen LoRA adapter added in.
    ///
    /// # Errors
    /// If it is missing, has a type that is not supported, is FP8 with no scale, or has a value that
    /// is too large for the chosen type; or if it has an adapter to train, or is in a MoE block that has one.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        within("Checkpoint::tensor", self.read_tensor(name, self.opened.precision.floats, device))
    }

    /// With floats in the format `floats`, if one is given.
    pub(super) fn read_tensor(
        &self,
        name: &str,
        floats: Option<Format>,
        device: &Device,
    ) -> Result<Tensor> {
        let count = match self.files().dims(name).ok() {
            Some(&[count, _, _]) => count,
            _ => 1,
        };
        let exact = if self.lora.changes(name)? {
            self.lora.merge(name, &self.read_weights(name, device)?)?
        } else if let Some(scale) = self.scale(name, count, &Device::Cpu)? {
            let stored = self.read_stored(name, Some(Format::F32), &Device::Cpu)?;
            stored
                .reshape((count, ()))?
                .broadcast_mul(&scale.unsqueeze(1)?)?
                .reshape(stored.shape())?
        } else {
            return self.read_stored(name, floats, device);
        };
        let rounded = ExpertWeights::quantize(
            &exact.reshape((1, (), exact.dim(D::Minus1)?))?,
            floats.unwrap_or(Format::F32),
        );
        within(name, rounded)?.stored().reshape(exact.shape())?.to_device(device)
    }

    fn read_stored(&self, name: &str, floats: Option<Format>, device: &Device) -> Result<Tensor> {
        let files = self.files();
        if packing::is_packed(files, self.encoding(), name) {
            let to = floats.unwrap_or(Format::F32);
            return read_unpacked(files, (self.encoding(), to), name, device);
        }
        let stored = files.tensor(name)?;
        match stored.stored_type {
            StoredType::Format(from) => {
                let unasked = if from.dtype().is_some() { from } else { Format::F32 };
                read_floats(&stored, (from, floats.unwrap_or(unasked)), device)
            }
            StoredType::I8 => bail!("tensor {name} has type I8, which is not supported"),
            StoredType::Other(DType::F8E4M3) if !self.is_part(name) => {
                Err(packing::missing_scales(name))
            }
            StoredType::Other(dtype) => {
                let tensor =
                    Tensor::from_raw_buffer(&stored.read()?, dtype, &stored.dims, &Device::Cpu)?;
                let chosen = floats.and_then(Format::dtype).filter(|_| dtype == DType::F64);
                let Some(chosen) = chosen else { return tensor.to_device(device) };
                let (wide, narrow) = (tensor.flatten_all()?, tensor.to_dtype(chosen)?);
                let back = narrow.flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>()?;
                if wide
                    .to_vec1::<f64>()?
                    .iter()
                    .zip(back)
                    .any(|(x, y)| x.is_finite() && !y.is_finite())
                {
                    bail!("{name} has a value that is too large for {}", chosen.as_str())
                }
                narrow.to_device(device)
            }
        }
    }
}
