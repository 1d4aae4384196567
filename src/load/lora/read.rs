//! Opens a PEFT folder. Each tensor is matched to the model at once, and read when its matrix is.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::config::PeftConfig;
use super::modules::{BaseModel, Matrix, Module, Target};
use super::rows::Rows;
use super::{CONFIG_FILE, Factors, KEY_PREFIX, Lora, SAVED_HEAD, WEIGHTS_FILE};
use crate::load::source::{Source, TensorFiles, safetensors};
use crate::load::{read_text, within};

/// One `lora_A` and `lora_B` of the file, as it bears on one of the model's matrices.
#[derive(Clone)]
struct Piece {
    names: [String; 2],
    /// The experts that it has: one, or all of a stack. A's rows go by expert and then by rank.
    experts: Range<usize>,
    /// So do B's columns, and not by rank and then by expert.
    groups_b: bool,
    rank: usize,
    /// PEFT took the matrix for its transpose, so that A is on the side of its outputs.
    is_swapped: bool,
    rows: Rows,
    scale: f64,
}

impl Piece {
    /// `[E, rank, K]` and `[E, N, rank]` for its experts, in F32. The second is scaled.
    fn read(&self, files: &TensorFiles) -> Result<[Tensor; 2]> {
        let read = |name: &str| files.tensor(name)?.floats(&Device::Cpu)?.to_dtype(DType::F32);
        let (count, rank) = (self.experts.len(), self.rank);
        let a = read(&self.names[0])?.reshape((count, rank, ()))?;
        let b = match (read(&self.names[1])?, self.groups_b) {
            (b, true) => b.reshape(((), count, rank))?.transpose(0, 1)?,
            (b, false) => b.reshape(((), rank, count))?.permute((2, 0, 1))?,
        };
        let (a, b) = if self.is_swapped { (b.t()?, a.t()?) } else { (a, b) };
        Ok([a, (self.rows.take(&b)? * self.scale)?])
    }
}

/// The factors of the experts `held`, each `[N, K]`. Zeros make up for a lower rank, or no adapter at all.
fn assemble(
    files: &TensorFiles,
    pieces: &[Piece],
    (held, n, k): (Range<usize>, usize, usize),
) -> Result<[Tensor; 2]> {
    let rank = pieces.iter().map(|piece| piece.rank).max().unwrap_or(0);
    let zeros = |dims| Tensor::zeros(dims, DType::F32, &Device::Cpu);
    let all = [zeros((held.len(), rank, k))?, zeros((held.len(), n, rank))?];
    for piece in pieces {
        let (first, end) = (piece.experts.start.max(held.start), piece.experts.end.min(held.end));
        if first >= end {
            continue;
        }
        for ((all, own), dim) in all.iter().zip(piece.read(files)?).zip([1, 2]) {
            let own = own.narrow(0, first - piece.experts.start, end - first)?;
            let own = own.pad_with_zeros(dim, 0, rank - piece.rank)?.contiguous()?;
            all.slice_set(&own, 0, first - held.start)?;
        }
    }
    Ok(all)
}

/// The names of each module's A and B.
fn find_modules(files: &TensorFiles) -> Result<BTreeMap<String, [String; 2]>> {
    let mut modules = BTreeMap::new();
    for name in files.names().filter(|&name| name != SAVED_HEAD) {
        let module = name.rsplit_once(".lora_").and_then(|(module, end)| {
            // The adapter's own name is there if the model's state was saved without PEFT's help.
            let end = end.strip_prefix(['A', 'B'])?;
            [".weight", ".default.weight"].contains(&end).then_some((module, end))
        });
        let Some((module, end)) = module else {
            bail!("found {name}, which is no lora_A or lora_B of a linear layer, and has no use")
        };
        let names = ["A", "B"].map(|factor| format!("{module}.lora_{factor}{end}"));
        if let Some(missing) = names.iter().find(|name| !files.contains(name)) {
            bail!("found {name}, but no {missing}")
        }
        let module = module.strip_prefix(KEY_PREFIX).unwrap_or(module);
        if modules.insert(module.to_owned(), names.clone()).is_some_and(|other| other != names) {
            bail!("found two adapters for {module}")
        }
    }
    if modules.is_empty() {
        bail!("it has no tensors")
    }
    Ok(modules)
}

struct Folder<'a> {
    files: &'a TensorFiles,
    config: PeftConfig,
    modules: BTreeMap<String, [String; 2]>,
    model: &'a BaseModel<'a>,
}

impl Folder<'_> {
    /// The parameter that the module `name` wraps, if it is a wrapper of a stack. PEFT nests a wrapper for
    /// each parameter, with the module's first innermost.
    fn parameter(&self, name: &str) -> Result<Option<String>> {
        let owner = name.trim_end_matches(".base_layer");
        if !owner.ends_with(".experts") {
            return Ok(None);
        }
        let all = ["down_proj", "up_proj", "gate_up_proj"].map(|end| format!("{owner}.{end}"));
        let has = |name: &String| self.config.targets_parameter(name) && self.model.has_stack(name);
        match all.into_iter().filter(has).nth(name.matches(".base_layer").count()) {
            Some(parameter) => Ok(Some(parameter)),
            None => bail!("the config's target_parameters name no stack of experts for it"),
        }
    }

    /// The module `name`, and the shapes of its A and B.
    fn open(&self, name: &str) -> Result<(String, Module, [&[usize]; 2])> {
        let own = self.parameter(name)?.unwrap_or_else(|| name.to_owned());
        let ([a, b], module) = (&self.modules[name], self.model.module(&own)?);
        Ok((own, module, [self.files.dims(a)?, self.files.dims(b)?]))
    }

    /// Whether PEFT took the stacks for their transposes. That depends on its version and on the family,
    /// so any stack that is not square is the better guide.
    fn swaps_stacks(&self) -> bool {
        let mut stacks = self.modules.keys().filter_map(|name| self.open(name).ok());
        let shown = stacks.find_map(|(_, Module { is_stack, n, k, .. }, [a, _])| {
            (is_stack && n != k).then(|| a.last() == Some(&n))
        });
        shown.unwrap_or_else(|| self.model.peft_swaps_stacks(self.config.is_before_0_19))
    }

    /// The stored name of the output layer, if the file's copy of it fits.
    fn head(&self) -> Result<String> {
        let module = self.modules.contains_key("lm_head").then(|| self.model.module("lm_head"));
        match module.transpose()?.and_then(|mut module| module.matrices.pop()) {
            Some(Matrix { target: Target::Linear(name), n, k, .. })
                if self.files.dims(SAVED_HEAD)? == [n, k] =>
            {
                Ok(name)
            }
            _ => bail!("found {SAVED_HEAD}, which has no adapter or is not of the model's shape"),
        }
    }

    fn pieces(&self, name: &str, swaps_stacks: bool) -> Result<Vec<(Matrix, Piece)>> {
        let (own, Module { matrices, experts, is_stack, n, k }, [a, b]) = self.open(name)?;
        let is_swapped = is_stack && swaps_stacks;
        let (inputs, outputs) = if is_swapped { (n, k) } else { (k, n) };
        let rank = a.first().map_or(0, |rows| rows / experts.len());
        let expected = [[rank * experts.len(), inputs], [outputs, rank * experts.len()]];
        if [a, b] != expected {
            bail!(
                "expected an A and a B of shapes {expected:?}, got {:?}: the adapter is for another model",
                [a, b]
            )
        }
        let (scale, names) = (self.config.scale(&own, rank)?, self.modules[name].clone());
        let groups_b = is_stack && self.config.groups_b_by_expert(&own)?;
        let piece = Piece { names, experts, groups_b, rank, is_swapped, rows: Rows::All, scale };
        let each = |matrix: Matrix| (matrix.clone(), Piece { rows: matrix.rows, ..piece.clone() });
        Ok(matrices.into_iter().map(each).collect())
    }
}

pub(in crate::load) fn read_folder(folder: &Path, model: &BaseModel) -> Result<Lora> {
    let (config, weights) = (folder.join(CONFIG_FILE), folder.join(WEIGHTS_FILE));
    if folder.is_file() {
        bail!("{}: expected the adapter's folder, as PEFT saves it, not a file", folder.display())
    }
    let config =
        within(config.display(), read_text(&config).and_then(|text| PeftConfig::parse(&text)))?;
    if !weights.exists() && weights.with_extension("bin").exists() {
        bail!(
            "{}: found only adapter_model.bin: have PEFT save it with safe_serialization=True",
            folder.display()
        )
    }
    let files = Arc::new(safetensors::open_file(&weights)?);
    let modules = within(weights.display(), find_modules(&files))?;
    let folder = Folder { files: &files, config, modules, model };

    let mut targets: HashMap<Target, (Matrix, Vec<Piece>)> = HashMap::new();
    let swaps_stacks = folder.swaps_stacks();
    for name in folder.modules.keys() {
        let place = format!("{}: {name}", weights.display());
        for (matrix, piece) in within(&place, folder.pieces(name, swaps_stacks))? {
            let pieces =
                &mut targets.entry(matrix.target.clone()).or_insert((matrix, Vec::new())).1;
            let Range { start, end } = piece.experts;
            if let Some(other) =
                pieces.iter().find(|p| p.experts.start < end && start < p.experts.end)
            {
                bail!("{place}: {} adapts the same matrix", other.names[0])
            }
            pieces.push(piece);
        }
    }
    let head = files.contains(SAVED_HEAD).then(|| within(weights.display(), folder.head()));
    let mut lora =
        Lora { head: head.transpose()?.map(|name| (name, files.clone())), ..Lora::default() };
    for (target, (Matrix { n, k, .. }, pieces)) in targets {
        let files = files.clone();
        let read = move |held: Range<usize>, device: &Device| {
            let [a, b] = assemble(&files, &pieces, (held, n, k))?;
            Ok(Factors { a: a.to_device(device)?, b: b.to_device(device)?, scale: 1.0 })
        };
        lora.insert(model, target, Box::new(read));
    }
    Ok(lora)
}
