//! A model's files, opened by their path.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_nn::VarBuilder;
use serde::de::DeserializeOwned;

use super::block::MoeBlock;
use super::builder;
use super::config::MoeConfig;
use super::describe::{GgufLayer, describe, find_blocks};
use super::family::Family;
use super::gguf::Gguf;
use super::json::Keys;
use super::lora::fresh::{self, Adapter, LoraConfig};
use super::lora::{self, BaseModel, Lora};
use super::matrices::{Precision, read_floats, read_unpacked, read_whole};
use super::packing::{self, Encoding};
use super::reader::read_layer;
use super::source::{Role, Source, StoredType, TensorFiles, safetensors};
use super::{fitting, read_text, within};
use crate::format::Format;
use crate::layer::MoeLayer;
use crate::nn::{Embedding, Linear};
use crate::weights::ExpertWeights;

/// In the hub's cache, the file that names a model's current folder under `snapshots`.
const HUB_REVISION: &str = "refs/main";

/// A model on disk: a folder of safetensors with its `config.json`, or a GGUF file, whole or split.
/// Clones share its open files.
///
/// Opening it reads only the headers. Weights are read as they are asked for, and outlive it.
///
/// ```no_run
/// # use candle_core::{DType, Device, Module, Tensor};
/// use candle_moe_ops::{Checkpoint, Format};
/// let checkpoint = Checkpoint::options().quantize(Format::Q4K).open("Qwen3-30B-A3B")?;
/// if let Some(layer) = checkpoint.moe_layer(3, &Device::Cpu)? {
///     let ys = layer.forward(&Tensor::ones((5, 2048), DType::F32, &Device::Cpu)?)?;
/// }
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    opened: Arc<Opened>,
    lora: Arc<Lora>,
}

struct Opened {
    contents: Contents,
    precision: Precision,
    /// A rank, and how many there are.
    shard: (usize, usize),
}

enum Contents {
    Folder {
        files: TensorFiles,
        config: MoeConfig,
        /// The text model's keys.
        json: serde_json::Value,
        layer_count: usize,
        /// For each layer that has tensors, the prefixes of its MoE blocks.
        blocks: BTreeMap<usize, Vec<String>>,
    },
    /// With the family to read it as, if that is not its own.
    Gguf(Gguf, Option<&'static Family>),
}

/// How a [`Checkpoint`] is to be read, from [`Checkpoint::options`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CheckpointOptions {
    dtype: Option<DType>,
    format: Option<Format>,
    read_as: Option<Arc<str>>,
    shard: Option<(usize, usize)>,
    adapter: Option<Arc<Path>>,
}

impl CheckpointOptions {
    /// Converts float weights to F32, F16 or BF16. By default they keep their stored type. Quantised
    /// weights, FP8 among them, and a MoE layer's router, biases and norms, are not affected.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Rounds the routed and shared experts to `format` as they load, whatever they are stored as.
    pub fn quantize(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Reads a model as the family `model_type`, whatever its config or metadata calls it. A tensor
    /// or a key that does not fit that family is still an error.
    pub fn read_as(self, model_type: &str) -> Self {
        Self { read_as: Some(model_type.into()), ..self }
    }

    /// Loads only the share of each layer's experts that falls to `rank` of `ranks`. The shares differ
    /// by one expert at most, and the outputs of all ranks sum to the layer's.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        Self { shard: Some((rank, ranks)), ..self }
    }

    /// Applies the LoRA adapter in `folder`, as PEFT or [`Adapter::save`] wrote it, to each matrix that
    /// it is for. Its weights are frozen.
    pub fn adapter(self, folder: impl AsRef<Path>) -> Self {
        Self { adapter: Some(folder.as_ref().into()), ..self }
    }

    /// As [`Checkpoint::open`], with these options.
    ///
    /// # Errors
    /// As for `Checkpoint::open`, and if the type is not one of the three, `read_as` names no family,
    /// the rank is not below the number of ranks, or the adapter is not plain LoRA or has a tensor that
    /// fits no matrix of the model.
    pub fn open(self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let open = || {
            let plain =
                Checkpoint { opened: Arc::new(self.read(path.as_ref())?), lora: Arc::default() };
            let Some(folder) = &self.adapter else { return Ok(plain) };
            let lora = Arc::new(lora::read_folder(folder, &plain.base_model()?)?);
            Ok(Checkpoint { lora, ..plain })
        };
        within("Checkpoint::open", open())
    }

    fn read(&self, path: &Path) -> Result<Opened> {
        let floats = self.dtype.and_then(Format::from_dtype);
        if let (Some(dtype), None) = (self.dtype, floats) {
            bail!("expected a dtype of F32, F16 or BF16, got {dtype:?}")
        }
        let (rank, ranks) = self.shard.unwrap_or((0, 1));
        if rank >= ranks {
            bail!("expected a shard whose rank is below the number of ranks, got {rank} of {ranks}")
        }
        let read_as = self.read_as.as_deref();
        let family = within("read_as", read_as.map(Family::chosen).transpose())?;
        let contents = if path.join(HUB_REVISION).is_file() {
            let revision = within(path.display(), read_text(&path.join(HUB_REVISION)))?;
            open_folder(&path.join("snapshots").join(revision.trim()), read_as)?
        } else if path.is_dir() {
            open_folder(path, read_as)?
        } else if path.extension().is_some_and(|end| end == "safetensors" || end == "json") {
            bail!("{}: expected the model's folder, not one of its files", path.display())
        } else {
            let file = Gguf::read(path)?;
            within(path.display(), GgufLayer::new(&file, family, 0))?;
            Contents::Gguf(file, family)
        };
        let precision = Precision { floats, all: self.format };
        Ok(Opened { contents, precision, shard: (rank, ranks) })
    }
}

fn open_folder(folder: &Path, read_as: Option<&str>) -> Result<Contents> {
    let (path, modelopt) = (folder.join("config.json"), folder.join("hf_quant_config.json"));
    if path.symlink_metadata().is_err() {
        bail!("{}: found no config.json; for a GGUF model, open its file", folder.display())
    }
    if modelopt.symlink_metadata().is_ok() {
        let checked = read_text(&modelopt).and_then(|text| packing::check_modelopt(&text));
        within(modelopt.display(), checked)?;
    }
    let read = |text: String| {
        if read_as.is_none() {
            fitting::refuse_unlisted(&text, folder)?;
        }
        Ok((MoeConfig::read(&text, read_as)?, Keys::parse(&text)?.into_json()))
    };
    let (config, json) = within(path.display(), read_text(&path).and_then(read))?;
    let stated = config.layer_count();
    let files = safetensors::open_folder(folder)?;
    let blocks = find_blocks(&files);
    let found = blocks.keys().next_back().map_or(0, |last| last.saturating_add(1));
    Ok(Contents::Folder { files, config, json, layer_count: stated.unwrap_or(found), blocks })
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("path", &self.files().path())
            .field("tensors", &self.files().names().len())
            .field("precision", &self.opened.precision)
            .field("shard", &self.opened.shard)
            .finish()
    }
}

impl Checkpoint {
    /// Opens a model's folder, with `config.json` and either `model.safetensors` or shards and their
    /// index, or any part of a GGUF file. Its weights keep the format that they are stored in.
    ///
    /// # Errors
    /// If a file is missing, cut off, corrupt or a Git LFS pointer, or the model's family or
    /// quantisation is not supported. The error names the file and the cause.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// The default options, to be changed and then [opened](CheckpointOptions::open).
    pub fn options() -> CheckpointOptions {
        CheckpointOptions::default()
    }

    fn files(&self) -> &TensorFiles {
        match &self.opened.contents {
            Contents::Folder { files, .. } => files,
            Contents::Gguf(file, _) => file.files(),
        }
    }

    fn encoding(&self) -> &Encoding {
        match &self.opened.contents {
            Contents::Folder { config, .. } => config.encoding(),
            Contents::Gguf(..) => &Encoding::Floats,
        }
    }

    /// The names of all its tensors, as the files have them, in alphabetical order.
    pub fn names(&self) -> Vec<String> {
        self.files().names().map(str::to_owned).collect()
    }

    /// Whether there is a tensor `name`, or a quantised matrix that stands for it, as `NAME.qweight`
    /// does for `NAME.weight`.
    pub fn contains(&self, name: &str) -> bool {
        packing::contains(self.files(), name)
    }

    /// Whether `name` has the scales or the packed codes of a matrix with another name.
    pub(super) fn is_part(&self, name: &str) -> bool {
        packing::is_part(self.files(), self.encoding(), name)
    }

    /// A folder's `config.json`, as your model's own type or as a `serde_json::Value`. The keys under a
    /// `text_config` come at the top.
    ///
    /// # Errors
    /// If the keys do not fit the type, or this is a GGUF file, which has [metadata](Self::gguf) instead.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        let config = match &self.opened.contents {
            Contents::Folder { json, .. } => T::deserialize(json).map_err(Error::msg),
            Contents::Gguf(..) => Err(Error::msg("a GGUF file has none: read gguf()'s metadata")),
        };
        within("Checkpoint::config: config.json", config)
    }

    /// A builder for the rest of a model: it gives each [`tensor`](Self::tensor) dequantised, in `dtype`,
    /// and times any GGUF `.scale` that it has.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(builder::Backend(self.clone())), dtype, device.clone())
    }

    /// The GGUF file, for its metadata; `None` for a folder.
    pub fn gguf(&self) -> Option<&Gguf> {
        match &self.opened.contents {
            Contents::Folder { .. } => None,
            Contents::Gguf(file, _) => Some(file),
        }
    }

    /// The number of decoder layers. Any layers for multi-token prediction follow those, and are not
    /// counted.
    ///
    /// # Errors
    /// If a GGUF file does not state it.
    pub fn layer_count(&self) -> Result<usize> {
        match &self.opened.contents {
            Contents::Folder { layer_count, .. } => Ok(*layer_count),
            Contents::Gguf(file, family) => {
                within("Checkpoint::layer_count", GgufLayer::new(file, *family, 0)?.layer_count())
            }
        }
    }

    /// The number of routed experts in layer `index`, over all ranks: 0 if the layer is dense.
    ///
    /// # Errors
    /// If the model has no such layer, a GGUF file lacks its tensors, or `config.json` calls it dense
    /// although it has experts.
    pub fn expert_count(&self, index: usize) -> Result<usize> {
        within(format_args!("Checkpoint::expert_count: layer {index}"), self.count(index))
    }

    /// The ids of the experts that [`moe_layer`](Self::moe_layer) loads: all, or this
    /// [shard's](CheckpointOptions::shard).
    ///
    /// # Errors
    /// As for [`expert_count`](Self::expert_count), and if there are more ranks than experts.
    pub fn expert_ids(&self, index: usize) -> Result<Range<usize>> {
        within(format_args!("Checkpoint::expert_ids: layer {index}"), self.held(index))
    }

    fn count(&self, index: usize) -> Result<usize> {
        let has_tensors = match &self.opened.contents {
            Contents::Folder { config, blocks, layer_count, .. } => {
                let prefixes = blocks.get(&index);
                match (config.layer(index), prefixes.and_then(|prefixes| prefixes.first())) {
                    (None, Some(prefix)) => {
                        bail!(
                            "found experts under {prefix}, but the config says that the layer is dense"
                        )
                    }
                    (Some(config), prefix) if prefix.is_some() || index < *layer_count => {
                        return Ok(config.block()?.1.count);
                    }
                    _ => prefixes.is_some(),
                }
            }
            Contents::Gguf(file, family) => {
                let layer = GgufLayer::new(file, *family, index)?;
                if layer.has_experts() {
                    return Ok(layer.sizes()?.0);
                }
                let has_tensors = !layer.names().is_empty();
                if !(has_tensors || layer.is_stated_dense()?) && index < layer.layer_count()? {
                    bail!("{} has no tensor of this layer", file.files().path().display())
                }
                has_tensors
            }
        };
        if !has_tensors && index >= self.layer_count()? {
            bail!("the model has only {} layers", self.layer_count()?)
        }
        Ok(0)
    }

    fn held(&self, index: usize) -> Result<Range<usize>> {
        let (count, (rank, ranks)) = (self.count(index)?, self.opened.shard);
        if (1..ranks).contains(&count) {
            bail!("{ranks} ranks are more than the {count} experts")
        }
        let start = |rank: usize| (rank as u128 * count as u128 / ranks as u128) as usize;
        Ok(start(rank)..start(rank + 1))
    }

    /// The MoE block of layer `index`, with its routing, biases and shared expert; `None` if that
    /// layer is dense.
    ///
    /// # Errors
    /// If the model has no such layer; a tensor of the block is missing, has a wrong shape or type, or
    /// has no use in the model's family; the chosen format cannot take a width; there are more ranks
    /// than experts; or a file can no longer be read.
    pub fn moe_layer(&self, index: usize, device: &Device) -> Result<Option<MoeLayer>> {
        within(format_args!("Checkpoint::moe_layer: layer {index}"), self.read_layer(index, device))
    }

    fn read_layer(&self, index: usize, device: &Device) -> Result<Option<MoeLayer>> {
        let held = self.held(index)?;
        if held.is_empty() {
            return Ok(None);
        }
        let (block, reading) =
            (self.block(index, held.start)?, (self.encoding(), self.opened.precision));
        let layer = read_layer(&block, self.files(), reading, held.clone(), device)?;
        self.lora.adapt_layer(layer, (index, held), device).map(Some)
    }

    /// The block of a layer that has experts, of which those from the `first` on are to be read.
    fn block(&self, index: usize, first: usize) -> Result<MoeBlock> {
        Ok(match &self.opened.contents {
            Contents::Folder { files, config, blocks, .. } => {
                let config = config.layer(index).expect("the layer has experts");
                match blocks.get(&index).map_or(&[][..], Vec::as_slice) {
                    [prefix] => describe(&config, files, prefix, first)?,
                    [] => bail!(
                        "the config gives this layer experts, but {} has no tensor such as \
                         model.layers.{index}.mlp.experts.0.up_proj.weight",
                        files.path().display()
                    ),
                    all => bail!("expected one block of experts, found {}", all.join(" and ")),
                }
            }
            Contents::Gguf(file, family) => GgufLayer::new(file, *family, index)?.describe()?,
        })
    }

    /// The same model with fresh LoRA adapters on `device`, and those adapters, to train and to save.
    /// [`moe_layer`](Self::moe_layer) and [`linear`](Self::linear) of the new checkpoint carry them.
    ///
    /// ```no_run
    /// # use candle_core::{Device, Module, Tensor};
    /// use candle_moe_ops::{Checkpoint, LoraConfig};
    /// let frozen = Checkpoint::open("Qwen3-30B-A3B-Q4_K_M.gguf")?;
    /// let (checkpoint, adapter) = frozen.add_lora(&LoraConfig::new(16), &Device::Cpu)?;
    /// let layer = checkpoint.moe_layer(0, &Device::Cpu)?;
    /// // Train `adapter.vars()`, and then:
    /// adapter.save("my-adapter")?;
    /// # candle_core::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the checkpoint is a shard or has an adapter already, the model lacks a target that `config`
    /// names, or the rank or alpha is out of range.
    pub fn add_lora(&self, config: &LoraConfig, device: &Device) -> Result<(Self, Adapter)> {
        let add = || {
            if !self.lora.is_empty() {
                bail!("the checkpoint has an adapter already")
            }
            if self.opened.shard.1 > 1 {
                bail!("expected a whole model, got a shard, which would train only its own experts")
            }
            let (lora, adapter) = fresh::make(config, &self.base_model()?, device)?;
            Ok((Self { opened: self.opened.clone(), lora: Arc::new(lora) }, adapter))
        };
        within("Checkpoint::add_lora", add())
    }

    fn base_model(&self) -> Result<BaseModel<'_>> {
        let (family, layers): (_, Vec<_>) = match &self.opened.contents {
            Contents::Folder { config, blocks, .. } => {
                (config.family()?, blocks.keys().copied().collect())
            }
            Contents::Gguf(file, family) => {
                let layer = |name: &str| {
                    name.strip_prefix("blk.")?.strip_suffix(".ffn_gate_inp.weight")?.parse().ok()
                };
                (
                    GgufLayer::new(file, *family, 0)?.family,
                    file.files().names().filter_map(layer).collect(),
                )
            }
        };
        let (layer_count, mut blocks) = (self.layer_count()?, BTreeMap::new());
        for index in layers.into_iter().filter(|&index| index < layer_count) {
            if within(format_args!("layer {index}"), self.count(index))? > 0 {
                blocks.insert(index, within(format_args!("layer {index}"), self.block(index, 0))?);
            }
        }
        let (files, encoding, gguf) = (self.files(), self.encoding(), self.gguf());
        let is_tied = match &self.opened.contents {
            Contents::Folder { json, .. } => json["tie_word_embeddings"] == true,
            Contents::Gguf(file, _) => !file.contains("output.weight"),
        };
        Ok(BaseModel { files, encoding, gguf, family, layer_count, is_tied, blocks })
    }

    /// The matrix `name` `[N, K]`, or the stack `[E, N, K]`, for [`mul_mat_id`](crate::mul_mat_id).
    /// Quantised weights stay as they are stored, and floats obey [`dtype`](CheckpointOptions::dtype).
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

    pub(super) fn read_scaled(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let read = |dtype| self.read_as(name, Format::from_dtype(dtype), device)?.to_dtype(dtype);
        let count = match self.files().dims(name).ok() {
            Some(&[count, _, _]) => count,
            _ => 1,
        };
        // Merging an adapter applies the scale.
        let is_merged = self.lora.changes(name)?;
        let Some(scale) = self.scale(name, count, device)?.filter(|_| !is_merged) else {
            return read(dtype);
        };
        let values = read(DType::F32)?;
        let scaled = values.reshape((count, ()))?.broadcast_mul(&scale.unsqueeze(1)?)?;
        scaled.reshape(values.shape())?.to_dtype(dtype)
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
                matrix = matrix.bias(&self.read_tensor(&bias, device)?.unsqueeze(0)?)?;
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

    /// The tensor `name`, dequantised. Floats come in the chosen [`dtype`](CheckpointOptions::dtype);
    /// by default as they are stored, and in F32 if they are quantised. Integers keep their type.
    /// A GGUF `.scale` beside it is a tensor of its own, and is not applied. A matrix that has a frozen
    /// LoRA adapter comes with that added in, and its scale too, by default in F32.
    ///
    /// # Errors
    /// If it is missing, has a type that is not supported, is FP8 with no scale, or has a value that
    /// is too large for the chosen type; or if it has an adapter to train, or is in a MoE block that has one.
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        within("Checkpoint::tensor", self.read_tensor(name, device))
    }

    fn read_tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.read_as(name, self.opened.precision.floats, device)
    }

    fn read_as(&self, name: &str, floats: Option<Format>, device: &Device) -> Result<Tensor> {
        let files = self.files();
        if self.lora.changes(name)? {
            let merged = self.lora.merge(name, &self.read_weights(name, device)?)?.unsqueeze(0)?;
            let rounded = ExpertWeights::quantize(&merged, floats.unwrap_or(Format::F32))?;
            return rounded.stored().squeeze(0)?.to_device(device);
        }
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
