//! Which of a model's layers have experts, by each family's keys.

use candle_core::Result;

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
            DenseLayers::Leading(key, dense) => every(1, keys.size(key)?.unwrap_or(dense), vec![]),
            DenseLayers::SparseStep => {
                let except = keys.sizes("mlp_only_layers")?.unwrap_or_default();
                every(step("decoder_sparse_step")?, 0, except)
            }
            DenseLayers::Listed => match keys.sizes("moe_layers")? {
                Some(layers) => Self::Listed(layers),
                None => every(step("interleave_moe_layer_step")?, 0, vec![]),
            },
            DenseLayers::Interval => Self::Every {
                step: step("moe_layer_interval")?,
                first: keys.size("moe_layer_start_index")?.unwrap_or(1),
                last: match keys.number("moe_layer_end_index")? {
                    None | Some(-1.0) => usize::MAX,
                    Some(_) => keys.required(&["moe_layer_end_index"], Keys::size)?,
                },
                except: vec![],
            },
            DenseLayers::Pattern => {
                let aliases = ["layers_block_type", "layer_types", "hybrid_override_pattern"];
                let has_experts: Vec<bool> = keys.required(&aliases, |keys, key| {
                    Ok(if key == "hybrid_override_pattern" {
                        keys.text(key)?.map(|kinds| kinds.chars().map(|kind| kind == 'E').collect())
                    } else {
                        keys.texts(key)?.map(|kinds| kinds.iter().map(|&k| k == "moe").collect())
                    })
                })?;
                Self::Listed((0..has_experts.len()).filter(|&index| has_experts[index]).collect())
            }
            DenseLayers::Unless(key) => match keys.flag(key)? {
                Some(true) => every(1, 0, vec![]),
                _ => Self::Listed(vec![]),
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
