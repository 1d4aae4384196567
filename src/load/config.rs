//! What a Hugging Face `config.json` says about a model's MoE blocks.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::family::Family;
use super::json::Keys;
use super::model::{LayerSettings, Model, model_type};
use super::packing::Encoding;
use super::{fitting, within};
use crate::format::Format;

/// The MoE settings of a model, for [`MoeLayer::load`](crate::MoeLayer::load).
///
/// ```
/// use candle_moe_ops::{Format, MoeConfig};
/// let config = MoeConfig::from_json(
///     r#"{"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768,
///         "num_experts": 128, "num_experts_per_tok": 8, "mlp_only_layers": [0]}"#,
/// )?
/// .quantize(Format::Q4K);
/// assert!(config.layer(0).is_none() && config.layer(1).is_some());
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct MoeConfig {
    /// `None` if every layer is dense.
    model: Option<Arc<Model>>,
    layer: Option<usize>,
    layer_count: Option<usize>,
    encoding: Arc<Encoding>,
    pub(super) format: Option<Format>,
}

impl MoeConfig {
    /// Reads the text of a Hugging Face `config.json`.
    ///
    /// A byte-order mark, `Infinity`, `NaN`, keys under `text_config` or the like and keys that do not bear on
    /// the block are all accepted. Sizes must be present; an absent option takes its default in
    /// transformers. A null flag is false, and a null count of shared experts is 0.
    ///
    /// # Errors
    /// If the text is not JSON; a key is missing, has a wrong value or an ambiguous null, or
    /// disagrees with its alias; a key asks for routing or experts that the family does not have; or
    /// the `model_type`, the activation or the `quantization_config` is not supported. The error
    /// names which.
    pub fn from_json(config: &str) -> Result<Self> {
        within("MoeConfig::from_json", Self::read(config, None))
    }

    /// Reads `config` as the family `read_as`, or else as its own `model_type`.
    pub(super) fn read(config: &str, read_as: Option<&str>) -> Result<Self> {
        let keys = Keys::parse(config)?;
        let own = model_type(&keys)?;
        let chosen = read_as.map(Family::chosen).transpose()?;
        Family::refuse_known("model_type", own.unwrap_or_default(), chosen)?;
        let Some(name) = read_as.or(own) else { bail!("missing key model_type") };
        let Some(family) = Family::of_model_type(name) else {
            return Err(fitting::unknown_model_type(name, config, None));
        };
        let model = Model::read(&keys, family, name)?.map(Arc::new);
        let layer_count = keys.size(family.depth_key)?;
        let encoding = Arc::new(Encoding::read(&keys)?);
        Ok(Self { model, layer: None, layer_count, encoding, format: None })
    }

    /// The settings of layer `index`, or `None` if that layer is dense.
    ///
    /// `index` is not held to `num_hidden_layers`: multi-token prediction layers follow the last.
    pub fn layer(&self, index: usize) -> Option<Self> {
        let model = self.model.as_ref()?.for_layer(Some(index))?;
        model.has_experts(index).then(|| Self { layer: Some(index), ..self.clone() })
    }

    /// Rounds routed and shared experts to `format` as they load, one at a time and on all cores.
    /// Routers, norms and latent projections keep their precision.
    #[must_use]
    pub fn quantize(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// The number of routed experts, E.
    ///
    /// # Errors
    /// If the model has no experts, or its layers differ in E and [`layer`](Self::layer) chose none.
    pub fn expert_count(&self) -> Result<usize> {
        let count = match (&self.model, self.layer) {
            (Some(model), None) => model.common_count(),
            _ => self.block().map(|(_, settings)| settings.count),
        };
        within("MoeConfig::expert_count", count)
    }

    /// Whether a stack of experts may be stored as `[E, K, N]`.
    pub(super) fn may_be_transposed(&self) -> bool {
        let stacks = self.model.iter().flat_map(|model| model.family.stacks);
        stacks.flat_map(|(_, stacking)| stacking.transposed()).any(|&transposed| transposed)
    }

    pub(super) fn family(&self) -> Result<&'static Family> {
        match &self.model {
            Some(model) => Ok(model.family),
            None => bail!("expected a model with experts, but every layer of this one is dense"),
        }
    }

    pub(super) fn encoding(&self) -> &Encoding {
        &self.encoding
    }

    /// The number of decoder layers, if the config states it.
    pub(super) fn layer_count(&self) -> Option<usize> {
        self.layer_count
    }

    /// The model as the chosen layer has it, and that layer's settings.
    pub(super) fn block(&self) -> Result<(&Model, LayerSettings)> {
        let Some(model) = self.model.as_ref().and_then(|model| model.for_layer(self.layer)) else {
            bail!("expected a model with experts, but every layer of this one is dense")
        };
        Ok((model, model.settings(self.layer)?))
    }
}
