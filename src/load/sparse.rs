//! Which of a model's layers have experts, by each family's keys.

use candle_core::{Result, bail};
use serde_json::Value;

use super::family::DenseLayers;
use super::json::{Keys, sizes};

/// The layers that have experts.
#[derive(Debug)]
pub(super) enum Layers {
    Listed(Vec<usize>),
    /// Every `step`th layer, counted from `phase`, from `first` to `last`.
    Every {
        step: usize,
        phase: usize,
        first: usize,
        last: usize,
        except: Vec<usize>,
    },
}

impl Layers {
    pub fn read(keys: &Keys, rule: DenseLayers) -> Result<Self> {
        let phased = |step, phase, first, except| Self::Every {
            step,
            phase,
            first,
            last: usize::MAX,
            except,
        };
        let every = |step: usize, first, except| phased(step, step - 1, first, except);
        // Any layers for multi-token prediction follow those that have a flag.
        let flagged = |first, flags: Vec<bool>| {
            every(1, first, (0..flags.len()).filter(|&index| !flags[index]).collect())
        };
        let frequencies = || {
            Result::Ok(
                keys.numbers("moe_layer_freq")?
                    .map(|each| each.iter().map(|&n| n != 0.0).collect()),
            )
        };
        let step = |key| Result::Ok(keys.positive(key)?.unwrap_or(1));
        Ok(match rule {
            DenseLayers::None => every(1, 0, vec![]),
            DenseLayers::Leading(key, dense) => {
                every(1, keys.optional(key, Keys::size, dense, 0)?, vec![])
            }
            DenseLayers::Frequency(dense) => {
                let first = keys.optional("first_k_dense_replace", Keys::size, dense, 0)?;
                match keys.value("moe_layer_freq") {
                    Some(Value::Array(_)) => flagged(first, frequencies()?.unwrap_or_default()),
                    _ => phased(step("moe_layer_freq")?, 0, first, vec![]),
                }
            }
            DenseLayers::Flags(dense) => {
                frequencies()?.map_or(every(1, dense, vec![]), |flags| flagged(0, flags))
            }
            DenseLayers::Enumerated(dense) => match keys.value("moe_layers_enum") {
                None => Self::read(keys, DenseLayers::Flags(dense))?,
                Some(value) => match enumerated(value) {
                    Some(layers) => Self::Listed(layers),
                    None => bail!(
                        "expected moe_layers_enum to list layers, got {:.80}",
                        value.to_string()
                    ),
                },
            },
            DenseLayers::Period => {
                let period = keys.positive("expert_layer_period")?.unwrap_or(2);
                phased(period, keys.optional("expert_layer_offset", Keys::size, 1, 0)?, 0, vec![])
            }
            DenseLayers::TypesOr(rule) => {
                // transformers saves the rule's keys beside the list, which overrides them.
                let unlisted = Self::read(keys, *rule)?;
                let kinds = read_kinds(keys, "mlp_layer_types", &["sparse", "dense"])?;
                kinds.map_or(unlisted, |flags| flagged(0, flags))
            }
            DenseLayers::SparseStep(dense) => {
                let except = keys.indices("mlp_only_layers")?.unwrap_or(dense.to_vec());
                every(step("decoder_sparse_step")?, 0, except)
            }
            DenseLayers::Listed => {
                let unlisted = every(step("interleave_moe_layer_step")?, 0, vec![]);
                keys.indices("moe_layers")?.map_or(unlisted, Self::Listed)
            }
            DenseLayers::Interval => Self::Every {
                step: step("moe_layer_interval")?,
                phase: step("moe_layer_interval")? - 1,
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
            Self::Every { step, phase, first, last, except } => {
                index % step == *phase
                    && (*first..=*last).contains(&index)
                    && !except.contains(&index)
            }
        }
    }
}

/// A list of layers, or the same as text with commas.
pub(super) fn enumerated(value: &Value) -> Option<Vec<usize>> {
    match value.as_str() {
        Some(text) => text.split(',').map(|layer| layer.trim().parse().ok()).collect(),
        None => sizes(value),
    }
}

/// Whether each layer has experts, from the kinds of layer as names or as a letter each.
fn read_pattern(keys: &Keys, key: &str) -> Result<Option<Vec<bool>>> {
    if key != "hybrid_override_pattern" {
        return read_kinds(
            keys,
            key,
            &["moe", "mlp", "mamba", "attention", "linear_attention", "full_attention"],
        );
    }
    let letters = keys.text(key)?.map(|text| text.split_inclusive(|_| true).collect());
    letters.map(|letters| are_first(key, letters, &["E", "M", "*", "-"])).transpose()
}

/// Whether each layer is of the first of the `known` kinds.
pub(super) fn read_kinds(keys: &Keys, key: &str, known: &[&str]) -> Result<Option<Vec<bool>>> {
    keys.texts(key)?.map(|kinds| are_first(key, kinds, known)).transpose()
}

fn are_first(key: &str, kinds: Vec<&str>, known: &[&str]) -> Result<Vec<bool>> {
    if let Some(kind) = kinds.iter().find(|kind| !known.contains(kind)) {
        bail!("expected {key} to have only {}, got {kind:?}", known.join(", "))
    }
    Ok(kinds.iter().map(|&kind| kind == known[0]).collect())
}
