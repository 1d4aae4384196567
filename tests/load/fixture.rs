//! One case of `tests/fixtures/models`, and the assertions that every file here uses.

use std::collections::HashMap;
use std::fmt::Debug;
use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, safetensors};
use candle_moe_ops::{Checkpoint, CheckpointOptions, MoeConfig, MoeLayer};
use candle_nn::VarBuilder;
use candle_nn::var_builder::ShardedSafeTensors;
use serde_json::Value;
use tempfile::TempDir;

pub const CPU: &Device = &Device::Cpu;
/// The layer that each fixture keeps.
pub const LAYER: usize = 1;
/// NMSE in F32.
pub const EXACT: f64 = 1e-9;
/// NMSE of `Experts` with 8-bit activations.
pub const QUANTISED: f64 = 3e-4;

pub type Tensors = HashMap<String, Tensor>;

pub struct Fixture {
    pub folder: PathBuf,
    pub case: Value,
    pub config: Value,
    /// Those of `saved.safetensors`, and the block's prefix among them.
    pub tensors: Tensors,
    pub prefix: String,
    pub outputs: Tensors,
}

impl Fixture {
    /// Every case, with its name printed as it comes up.
    pub fn all() -> Result<impl Iterator<Item = Result<Self>>> {
        let folders = std::fs::read_dir(Self::open("mixtral")?.folder.join(".."))?;
        let cases = folders.flatten().filter(|entry| entry.path().join("case.json").exists());
        Ok(cases.map(|entry| {
            println!("{}", entry.file_name().display());
            Self::open(&entry.file_name().to_string_lossy())
        }))
    }

    pub fn open(name: &str) -> Result<Self> {
        let folder =
            PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(name);
        let text = |name| std::fs::read_to_string(folder.join(name));
        let case: Value = serde_json::from_str(&text("case.json")?)?;
        Ok(Self {
            config: serde_json::from_str(&text("config.json")?)?,
            tensors: safetensors::load(folder.join("saved.safetensors"), CPU)?,
            prefix: case["prefixes"]["saved.safetensors"].as_str().unwrap().to_owned(),
            outputs: safetensors::load(folder.join("outputs.safetensors"), CPU)?,
            case,
            folder,
        })
    }

    pub fn config(&self) -> candle_core::Result<MoeConfig> {
        MoeConfig::from_json(&self.config.to_string())
    }

    /// The keys of the text model, however it is nested.
    pub fn text_keys(&mut self) -> &mut serde_json::Map<String, Value> {
        let levels = ["/thinker_config/text_config", "/text_config", ""];
        let level = levels.into_iter().find(|level| self.config.pointer(level).is_some()).unwrap();
        self.config.pointer_mut(level).unwrap().as_object_mut().unwrap()
    }

    pub fn vb(&self, dtype: DType) -> VarBuilder<'static> {
        VarBuilder::from_tensors(self.tensors.clone(), dtype, CPU).pp(&self.prefix)
    }

    pub fn load(&self) -> candle_core::Result<MoeLayer> {
        MoeLayer::load(&self.config()?.layer(LAYER).unwrap(), self.vb(DType::F32))
    }

    /// The config and the tensors as a model's folder.
    pub fn save(&self) -> candle_core::Result<TempDir> {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("config.json"), format!("{:#}", self.config))?;
        safetensors::save(&self.tensors, folder.path().join("model.safetensors"))?;
        Ok(folder)
    }

    /// The layer, through a folder and a `Checkpoint`.
    pub fn read_with(&self, options: CheckpointOptions) -> candle_core::Result<MoeLayer> {
        Ok(options.open(self.save()?)?.moe_layer(LAYER, CPU)?.unwrap())
    }

    pub fn read(&self) -> candle_core::Result<MoeLayer> {
        self.read_with(Checkpoint::options())
    }

    /// The layer by each way in: a map of tensors, a `VarBuilder` over a file, the same as one shard,
    /// and a `Checkpoint`.
    pub fn every_way(&self) -> Result<[candle_core::Result<MoeLayer>; 4]> {
        let (folder, config) = (self.save()?, self.config()?.layer(LAYER).unwrap());
        let path = folder.path().join("model.safetensors");
        let vb = VarBuilder::from_buffered_safetensors(std::fs::read(&path)?, DType::F32, CPU)?;
        // SAFETY: nothing changes the file while it is mapped.
        let sharded = unsafe { ShardedSafeTensors::var_builder(&[path], DType::F32, CPU)? };
        Ok([
            self.load(),
            MoeLayer::load(&config, vb.pp(&self.prefix)),
            MoeLayer::load_shard(&config, sharded.pp(&self.prefix), 0, config.expert_count()?),
            self.read(),
        ])
    }

    /// Asserts that each way in gives an error with each of `words`.
    #[track_caller]
    pub fn assert_always_refused(&self, words: &[&str]) -> Result<()> {
        for result in self.every_way()? {
            assert_refused(result, words);
        }
        Ok(())
    }

    pub fn name(&self, leaf: &str) -> String {
        format!("{}.{leaf}", self.prefix)
    }

    pub fn take(&mut self, leaf: &str) -> Tensor {
        self.tensors.remove(&self.name(leaf)).unwrap()
    }

    pub fn put(&mut self, leaf: &str, tensor: Tensor) {
        self.tensors.insert(self.name(leaf), tensor);
    }

    pub fn xs(&self) -> &Tensor {
        &self.outputs["xs"]
    }

    /// The layer's output for `xs`, with the token ids if the case has any.
    pub fn run(&self, layer: &MoeLayer) -> candle_core::Result<Tensor> {
        match self.outputs.get("token_ids") {
            Some(ids) => layer.forward_routed(self.xs(), &layer.route_tokens(self.xs(), ids)?),
            None => layer.forward(self.xs()),
        }
    }

    /// Asserts that `layer` gives transformers' output.
    #[track_caller]
    pub fn check(&self, layer: &MoeLayer, bound: f64) -> Result<()> {
        assert_close(&self.run(layer)?, &self.outputs["ys"], bound)
    }
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

pub fn nmse(got: &Tensor, expected: &Tensor) -> Result<f64> {
    assert_eq!(got.dims(), expected.dims());
    let (got, expected) = (values(got)?, values(expected)?);
    let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    Ok(error / expected.iter().map(|value| value * value).sum::<f64>())
}

#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    let error = nmse(got, expected)?;
    assert!(error <= bound, "NMSE {error:e} is above {bound:e}");
    Ok(())
}

/// Asserts an error whose message has each of `words`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: candle_core::Result<T>, words: &[&str]) {
    let message = result.expect_err(&format!("an error with {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// Seeded values from -1 to 1.
pub fn random(seed: u64, dims: &[usize]) -> Result<Tensor> {
    use rand::{Rng, SeedableRng, rngs::StdRng};
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..dims.iter().product()).map(|_: usize| rng.random_range(-1f32..1.0));
    Ok(Tensor::from_vec(values.collect(), dims, CPU)?)
}
