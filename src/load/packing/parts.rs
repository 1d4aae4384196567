//! The names of the tensors that make up a matrix.

use candle_core::{Result, bail};

use super::{Encoding, Packing};
use crate::load::source::Source;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// The tensor with the matrix's own name.
    Weight,
    Scale,
    /// ModelOpt's factor on a whole matrix.
    Factor,
    // compressed-tensors
    PackedWeight,
    Divisor,
    Shape,
    ZeroPoint,
    // gpt-oss
    Blocks,
    BlockScales,
    // AWQ, GPTQ and MLX
    QWeight,
    QZeros,
    Scales,
    Biases,
    GroupIndex,
    /// It changes the product in a way that no packing here does.
    Unsupported,
}

/// How each part's name ends. An ending with a dot takes the place of `.weight`, and any other follows
/// the matrix's name. Errors use a part's first ending.
const ENDINGS: [(Part, &str); 21] = [
    (Part::Weight, ""),
    (Part::Scale, "_scale"),
    (Part::Scale, "_scale_inv"),
    (Part::Scale, "_weight_scale"),
    (Part::Scale, "_weight_scale_inv"),
    (Part::Factor, "_scale_2"),
    (Part::Factor, "_weight_scale_2"),
    (Part::PackedWeight, "_packed"),
    (Part::Divisor, "_global_scale"),
    (Part::Shape, "_shape"),
    (Part::ZeroPoint, "_zero_point"),
    (Part::Blocks, "_blocks"),
    (Part::BlockScales, "_scales"),
    (Part::QWeight, ".qweight"),
    (Part::QZeros, ".qzeros"),
    (Part::Scales, ".scales"),
    (Part::Biases, ".biases"),
    (Part::GroupIndex, ".g_idx"),
    (Part::GroupIndex, "_g_idx"),
    (Part::Unsupported, ".pre_quant_scale"),
    (Part::Unsupported, ".global_scale"),
];

/// DeepSeek-V4's ending. Without an FP8 config it has other meanings.
const SHORT_SCALE: (Part, &str) = (Part::Scale, ".scale");

/// The tensors of a module, of which any quantised or plain matrix has one.
pub(in crate::load) const CODES: [&str; 3] = ["weight", "weight_packed", "qweight"];

fn endings(encoding: &Encoding) -> impl Iterator<Item = (Part, &'static str)> + use<> {
    ENDINGS.into_iter().chain(encoding.has_fp8().then_some(SHORT_SCALE))
}

fn spell(matrix: &str, ending: &str) -> Option<String> {
    let stem = if ending.starts_with('.') { matrix.strip_suffix(".weight")? } else { matrix };
    Some(format!("{stem}{ending}"))
}

/// Each name that the matrix `name`, or a part of it, may have.
pub(in crate::load) fn spellings(name: &str) -> impl Iterator<Item = String> + use<> {
    let name = name.to_owned();
    ENDINGS.into_iter().filter_map(move |(_, ending)| spell(&name, ending))
}

/// The matrices that the tensor `name` could be, or be a part of.
pub(in crate::load) fn matrices_of<'a>(
    encoding: &Encoding,
    name: &'a str,
) -> impl Iterator<Item = String> + use<'a> {
    endings(encoding).filter_map(move |(_, ending)| {
        let stem = name.strip_suffix(ending)?;
        Some(if ending.starts_with('.') { format!("{stem}.weight") } else { stem.to_owned() })
    })
}

/// Whether the tensor `name` is for kernels that round activations to FP8, FP4 or integers.
pub(in crate::load) fn is_for_activations(name: &str) -> bool {
    let endings = ["input_scale", "input_global_scale", "input_zero_point", "activation_scale"];
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Whether `source` has the matrix `name`, or any part of it, in any packing.
pub(in crate::load) fn contains(source: &dyn Source, name: &str) -> bool {
    spellings(name).any(|name| source.contains(&name))
}

/// Whether other tensors are needed to read the matrix `name`.
pub(in crate::load) fn is_packed(source: &dyn Source, encoding: &Encoding, name: &str) -> bool {
    Parts::find(source, encoding, name).unused.iter().any(|(part, _)| *part != Part::Weight)
}

/// Whether the tensor `name` is a part of a matrix that has another name.
pub(in crate::load) fn is_part(source: &dyn Source, encoding: &Encoding, name: &str) -> bool {
    matrices_of(encoding, name).filter(|matrix| matrix != name).any(|matrix| {
        let parts = Parts::find(source, encoding, &matrix);
        [Part::Weight, Part::PackedWeight, Part::QWeight, Part::Blocks]
            .iter()
            .any(|&codes| parts.has(codes))
    })
}

/// The tensors that a source has of one matrix.
pub(super) struct Parts<'s, 'a> {
    pub source: &'s dyn Source,
    pub encoding: &'a Encoding,
    pub matrix: &'a str,
    unused: Vec<(Part, String)>,
}

impl<'s, 'a> Parts<'s, 'a> {
    pub fn find(source: &'s dyn Source, encoding: &'a Encoding, matrix: &'a str) -> Self {
        let all =
            endings(encoding).filter_map(|(part, ending)| Some((part, spell(matrix, ending)?)));
        let unused = all.filter(|(_, name)| source.contains(name)).collect();
        Self { source, encoding, matrix, unused }
    }

    pub fn has(&self, part: Part) -> bool {
        self.unused.iter().any(|(found, _)| *found == part)
    }

    /// The name that `part` has, or else should have.
    pub fn name(&self, part: Part) -> String {
        let found = self.unused.iter().find(|(found, _)| *found == part);
        let usual = || spell(self.matrix, ENDINGS.iter().find(|(each, _)| *each == part)?.1);
        found.map(|(_, name)| name.clone()).or_else(usual).unwrap_or_default()
    }

    /// The name of `part`, which the packing reads. Only plain floats may be absent: a `VarMap` makes
    /// those.
    pub fn take(&mut self, part: Part) -> Result<String> {
        let name = self.name(part);
        if !(self.has(part) || self.unused.is_empty() && part == Part::Weight) {
            bail!("missing tensor {name}")
        }
        self.unused.retain(|(_, other)| *other != name);
        Ok(name)
    }

    pub fn take_if_present(&mut self, part: Part) -> Option<String> {
        self.take(part).ok()
    }

    pub fn packing(&self) -> Result<Packing> {
        let has_any = |parts: &[Part]| parts.iter().any(|&part| self.has(part));
        Ok(if has_any(&[Part::Blocks, Part::BlockScales]) {
            Packing::GptOss
        } else if has_any(&[Part::PackedWeight, Part::Divisor]) {
            Packing::CompressedTensors
        } else if has_any(&[Part::QWeight, Part::QZeros]) {
            Packing::Gptq
        } else if has_any(&[Part::Scales, Part::Biases]) {
            Packing::Mlx
        } else if has_any(&[Part::Scale, Part::Factor]) {
            Packing::Scaled
        } else if let Some((_, name)) = self.unused.iter().find(|(part, _)| *part != Part::Weight) {
            bail!("found {name}, but not the codes and scales that go with it")
        } else {
            Packing::Plain
        })
    }

    /// Read without such a tensor, the weights could be plausible and wrong.
    pub fn refuse_unused(&self) -> Result<()> {
        match self.unused.first() {
            Some((Part::Unsupported, name)) => {
                bail!("found {name}: ModelOpt's AWQ and MLX's global_scale are not supported")
            }
            Some((_, name)) => bail!("found {name}, but the matrix is packed in another way"),
            None => Ok(()),
        }
    }
}
