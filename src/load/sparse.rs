//! Which of a model's layers have experts, by each family's keys.

use candle_core::{Result, bail};

use super::family::DenseLayers;
use super::json::Keys;

/// The layers that have experts.
#[derive(Debug)]
pub(super) enum Layers {
    Listed(Vec<usize>),
    /// The last of every `step` layers, from `first` to `last`.
    Every {
        step: usize,
        first: usize,
        last: usize,
        except: Vec<usize>,
    },
}

impl Layers {
    pub fn read(keys: &Keys, rule: DenseLayers) -> Result<Self> {
        let every = |step, first, except| Self::Every { step, first, last: usize::MAX, except };
        let step = |key| Result::Ok(keys.positive(key)?.unwrap_or(1));
        Ok(match rule {
            DenseLayers::None => every(1, 0, vec![]),
            DenseLayers::Leading(key, dense) => {
                every(1, keys.optional(key, Keys::size, dense, 0)?, vec![])
            }
            DenseLayers::SparseStep => {
                let except = keys.indices("mlp_only_layers")?.unwrap_or_default();
                every(step("decoder_sparse_step")?, 0, except)
            }
            DenseLayers::Listed => {
                let unlisted = every(step("interleave_moe_layer_step")?, 0, vec![]);
                keys.indices("moe_layers")?.map_or(unlisted, Self::Listed)
            }
            DenseLayers::Interval => Self::Every {
                step: step("moe_layer_interval")?,
                first: keys.optional("moe_layer_start_index", Keys::size, 1, 0)?,
                last: match keys.number("moe_layer_end_index")? {
                    None | Some(-1.0) => usize::MAX,
                    Some(_) => keys.required(&["moe_layer_end_index"], Keys::size)?,
                },
                except: vec![],
            },
            DenseLayers::Pattern => {
                let aliases = ["layers_block_type", "layer_types", "hybrid_override_pattern"];
                let has_experts = keys.required(&aliases, read_pattern)?;
                Self::Listed((0..has_experts.len()).filter(|&index| has_experts[index]).collect())
            }
            DenseLayers::Unless(key) => match keys.flag(key, false)? {
                true => every(1, 0, vec![]),
                false => Self::Listed(vec![]),
            },
        })
    }

    pub fn contains(&self, index: usize) -> bool {
        match self {
            Self::Listed(layers) => layers.contains(&index),
            Self::Every { step, first, last, except } => {
                index % step == step - 1
                    && (*first..=*last).contains(&index)
                    && !except.contains(&index)
            }
        }
    }
}

/// Whether each layer has experts, from the kinds of layer as names or as a letter each.
fn read_pattern(keys: &Keys, key: &str) -> Result<Option<Vec<bool>>> {
    let (kinds, known): (_, &[&str]) = match key {
        "hybrid_override_pattern" => {
            let letters = keys.text(key)?.map(|text| text.split_inclusive(|_| true).collect());
            (letters, &["E", "M", "*", "-"])
        }
        _ => (
            keys.texts(key)?,
            &["moe", "mlp", "mamba", "attention", "linear_attention", "full_attention"],
        ),
    };
    if let Some(kind) = kinds.iter().flatten().find(|kind| !known.contains(kind)) {
        bail!("expected {key} to have only {}, got {kind:?}", known.join(", "))
    }
    Ok(kinds.map(|kinds| kinds.iter().map(|&kind| kind == known[0]).collect()))
}
