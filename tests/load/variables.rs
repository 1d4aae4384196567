//! `MoeLayer::load` over a `VarMap`.

use std::sync::Mutex;

use anyhow::Result;
use candle_core::{D, DType, Device, Module, Shape, Tensor, Var, safetensors};
use candle_moe_ops::{Format, MoeConfig, MoeLayer, Projection};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{AdamW, Init, Optimizer, VarBuilder, VarMap};

use crate::fixture::*;

const FRESH: &str = "layer.block";

fn filled(tensors: &Tensors, dtype: DType) -> Result<VarMap> {
    let map = VarMap::new();
    for (name, tensor) in tensors {
        map.data()
            .lock()
            .unwrap()
            .insert(name.clone(), Var::from_tensor(&tensor.to_dtype(dtype)?)?);
    }
    Ok(map)
}

fn load(config: &MoeConfig, map: &VarMap, prefix: &str) -> candle_core::Result<MoeLayer> {
    MoeLayer::load(config, VarBuilder::from_varmap(map, DType::F32, CPU).pp(prefix))
}

/// Every variable that the output depends on must get a gradient, and after each step the layer
/// must be the one that a new load of plain copies gives.
fn check_training(fixture: &Fixture, map: &VarMap, prefix: &str, dtype: DType) -> Result<()> {
    let (config, xs) = (fixture.config()?.layer(LAYER).unwrap(), fixture.xs());
    let layer = MoeLayer::load(&config, VarBuilder::from_varmap(map, dtype, CPU).pp(prefix))?;
    let variables = map.data().lock().unwrap().clone();
    let mut optimiser = AdamW::new_lr(map.all_vars(), 0.05)?;
    for _ in 0..2 {
        let before = fixture.run(&layer)?;
        let gradients = (&before * random(0, xs.dims())?)?.sum_all()?.backward()?;
        for (name, variable) in &variables {
            let only_picks =
                ["correction_bias", "expert_bias", "router_bias", "gate.bias", "tid2eid"]
                    .iter()
                    .any(|end| name.ends_with(end));
            let gradient = gradients.get(variable).map(values).transpose()?;
            let moves = gradient.is_some_and(|each| each.iter().any(|&value| value != 0.0));
            // Sparsemixer's weights are 1 unless logits nearly tie, and a fresh table has one expert.
            let is_fixed = fixture.folder.ends_with("phimoe_published")
                || (fixture.outputs.contains_key("token_ids") && prefix == FRESH);
            let is_router = name.ends_with(".gate.weight") || name.ends_with(".router.weight");
            assert!(moves != only_picks || (is_fixed && is_router), "{name}");
        }
        optimiser.step(&gradients)?;
        let copies = variables.iter().map(|(name, each)| Ok((name.clone(), each.detach().copy()?)));
        let copies = VarBuilder::from_tensors(copies.collect::<Result<_>>()?, dtype, CPU);
        let expected = fixture.run(&MoeLayer::load(&config, copies.pp(prefix))?)?;
        assert!(nmse(&before, &expected)? > 1e-3);
        // BF16 weights round the activations, which the paths with and without gradients do apart.
        assert_close(
            &fixture.run(&layer)?,
            &expected,
            if dtype == DType::F32 { EXACT } else { 3e-5 },
        )?;
    }
    Ok(())
}

fn unquantised() -> Result<impl Iterator<Item = Result<Fixture>>> {
    let is_quantised = |fixture: &Fixture| !fixture.config["quantization_config"].is_null();
    Ok(Fixture::all()?.filter(move |fixture| !fixture.as_ref().is_ok_and(is_quantised)))
}

#[test]
fn a_fresh_map_trains_in_every_family() -> Result<()> {
    for fixture in unquantised()? {
        check_training(&fixture?, &VarMap::new(), FRESH, DType::F32)?;
    }
    Ok(())
}

#[test]
fn a_filled_map_trains_if_stacked_and_is_refused_if_not() -> Result<()> {
    for fixture in unquantised()? {
        let fixture = fixture?;
        let config = fixture.config()?.layer(LAYER).unwrap();
        for (file, prefix) in fixture.case["prefixes"].as_object().unwrap() {
            let tensors = safetensors::load(fixture.folder.join(file), CPU)?;
            let (map, prefix) = (filled(&tensors, DType::F32)?, prefix.as_str().unwrap());
            if tensors.keys().any(|name| name.contains(".experts.0.")) {
                assert_refused(load(&config, &map, prefix), &["experts.0.", "tracks gradients"]);
                continue;
            }
            fixture.check(&load(&config, &map, prefix)?, EXACT)?;
            assert_eq!(map.all_vars().len(), tensors.len());
            let refused = load(&config.clone().quantize(Format::F16), &map, prefix);
            assert_refused(refused, &["tracks gradients", "quantize"]);
            check_training(&fixture, &map, prefix, DType::F32)?;
            check_training(&fixture, &filled(&tensors, DType::BF16)?, prefix, DType::BF16)?;
        }
    }
    Ok(())
}

#[test]
fn a_fresh_map_loads_a_stacked_checkpoint_afterwards() -> Result<()> {
    for name in ["granitemoe", "granitemoeshared", "gpt_oss", "llama4", "gemma4", "qwen3_vl_moe"] {
        let (fixture, mut map) = (Fixture::open(name)?, VarMap::new());
        let layer = load(&fixture.config()?, &map, &fixture.prefix)?;
        map.load(fixture.folder.join("saved.safetensors"))?;
        fixture.check(&layer, EXACT)?;
    }
    Ok(())
}

#[test]
fn a_map_of_tensors_shares_its_variables_whatever_their_type() -> Result<()> {
    /// A variable's storage, as a map may hold it.
    type Held = fn(&Var) -> candle_core::Result<Tensor>;
    let (whole, detached): (Held, Held) =
        (|v| Ok(v.as_tensor().clone()), |v| Ok(v.as_detached_tensor()));
    let view: Held = |v| v.unsqueeze(0)?.squeeze(0);
    for name in ["granitemoeshared", "gpt_oss", "llama4", "gemma4", "qwen3_vl_moe"] {
        for (held, stored, asked) in [
            (whole, DType::BF16, DType::BF16),
            (whole, DType::BF16, DType::F32),
            (view, DType::F16, DType::F32),
            (detached, DType::BF16, DType::BF16),
            (detached, DType::F32, DType::F32),
        ] {
            let (mut fixture, mut steps) = (Fixture::open(name)?, Vec::new());
            for tensor in fixture.tensors.values_mut() {
                let variable = Var::zeros(tensor.shape(), stored, CPU)?;
                steps.push((variable.clone(), tensor.to_dtype(stored)?));
                *tensor = held(&variable)?;
            }
            let config = fixture.config()?.layer(LAYER).unwrap();
            let early = MoeLayer::load(&config, fixture.vb(asked))?;
            steps.iter().try_for_each(|(variable, values)| variable.set(values))?;
            let late = MoeLayer::load(&config, fixture.vb(asked))?;
            assert_close(&early.forward(fixture.xs())?, &late.forward(fixture.xs())?, EXACT)?;
        }
    }
    Ok(())
}

/// Each tensor is cut out of a longer one, so that no reshape of it is a view.
#[test]
fn interleaved_weights_in_any_layout_are_shared() -> Result<()> {
    let (mut fixture, mut steps) = (Fixture::open("gpt_oss")?, Vec::new());
    for tensor in fixture.tensors.values_mut() {
        let longer = tensor.pad_with_zeros(D::Minus1, 1, 0)?;
        let variable = Var::zeros(longer.shape(), DType::F32, CPU)?;
        *tensor = variable.as_detached_tensor().narrow(D::Minus1, 1, tensor.dim(D::Minus1)?)?;
        steps.push((variable, longer));
    }
    let layer = fixture.load()?;
    steps.iter().try_for_each(|(variable, values)| variable.set(values))?;
    fixture.check(&layer, EXACT)
}

/// An adapter of zeros makes the layer take gate and up apart, and candle join their gradients.
#[test]
fn one_stack_of_gate_and_up_gets_the_gradients_of_its_parts() -> Result<()> {
    for name in ["gpt_oss", "llama4"] {
        let fixture = Fixture::open(name)?;
        let (map, xs) = (filled(&fixture.tensors, DType::F32)?, Var::from_tensor(fixture.xs())?);
        let whole = load(&fixture.config()?, &map, &fixture.prefix)?;
        let (count, n, k) = whole.experts().weights(Projection::Up).unwrap().dims();
        let (a, b) = (random(0, &[count, 1, k])?, Tensor::zeros((count, n, 1), DType::F32, CPU)?);
        let apart = whole.clone().adapter(Projection::Up, &a, &b, 1.0)?;
        let gradients = |layer: &MoeLayer| -> Result<_> {
            Ok((layer.forward(&xs)? * random(1, xs.dims())?)?.sum_all()?.backward()?)
        };
        let (got, expected) = (gradients(&whole)?, gradients(&apart)?);
        for variable in map.all_vars().iter().chain([&xs]) {
            assert_close(got.get(variable).unwrap(), expected.get(variable).unwrap(), EXACT)?;
        }
    }
    Ok(())
}

/// Nothing else shares what is read from a file, so it is laid out for the fastest kernels.
#[test]
fn transposed_experts_from_a_file_are_laid_out_in_rows() -> Result<()> {
    for name in ["gpt_oss", "llama4"] {
        let fixture = Fixture::open(name)?;
        let bytes = std::fs::read(fixture.folder.join("saved.safetensors"))?;
        let vb = VarBuilder::from_buffered_safetensors(bytes, DType::F32, CPU)?;
        let layer = MoeLayer::load(&fixture.config()?, vb.pp(&fixture.prefix))?;
        fixture.check(&layer, EXACT)?;
        for projection in [Projection::Gate, Projection::Up, Projection::Down] {
            // F32 weights give their own tensor.
            assert!(layer.experts().weights(projection).unwrap().dequantize()?.is_contiguous());
        }
    }
    Ok(())
}

#[test]
fn a_variable_for_one_experts_bias_is_refused() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    for expert in 0..6 {
        fixture.put(&format!("experts.{expert}.w2.bias"), random(0, &[16])?);
    }
    fixture.put("experts.4.w2.bias", Var::from_tensor(&random(0, &[16])?)?.into_inner());
    assert_refused(fixture.load(), &["experts.4.w2.bias", "tracks gradients"]);
    Ok(())
}

/// A backend that changes each tensor as it gives it, and notes its name.
struct Custom<'a, F> {
    tensors: &'a Tensors,
    change: F,
    reads: &'a Mutex<Vec<String>>,
}

impl<F: Fn(&str, &Tensor) -> candle_core::Result<Tensor> + Send + Sync> SimpleBackend
    for Custom<'_, F>
{
    fn get(
        &self,
        _: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        on: &Device,
    ) -> candle_core::Result<Tensor> {
        self.get_unchecked(name, dtype, on)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        self.reads.lock().unwrap().push(name.to_owned());
        (self.change)(name, &self.tensors[name])?.to_dtype(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }
}

/// The layer through a [`Custom`] backend, and the names that were read.
fn through(
    fixture: &Fixture,
    change: impl Fn(&str, &Tensor) -> candle_core::Result<Tensor> + Send + Sync,
) -> Result<(MoeLayer, Vec<String>)> {
    let reads = Mutex::default();
    let backend = Box::new(Custom { tensors: &fixture.tensors, change, reads: &reads });
    let vb = VarBuilder::from_backend(backend, DType::F32, Device::Cpu).pp(&fixture.prefix);
    let layer = MoeLayer::load(&fixture.config()?, vb)?;
    Ok((layer, reads.into_inner()?))
}

#[test]
fn only_the_router_of_a_file_is_read_twice() -> Result<()> {
    for name in ["gpt_oss", "llama4"] {
        let fixture = Fixture::open(name)?;
        let (layer, mut reads) = through(&fixture, |_, tensor| tensor.copy())?;
        fixture.check(&layer, EXACT)?;
        reads.retain(|name| !name.ends_with("router.weight"));
        assert_eq!(reads.len(), fixture.tensors.len() - 1, "{reads:?}");
    }
    Ok(())
}

/// The layer is then built anew for each step, as a `Linear` over such a builder is.
#[test]
fn a_builder_may_compute_its_tensors_from_variables() -> Result<()> {
    for name in ["granitemoe", "llama4"] {
        let fixture = Fixture::open(name)?;
        let map = filled(&fixture.tensors, DType::F32)?;
        let (direct, mut factors) = (load(&fixture.config()?, &map, &fixture.prefix)?, Vec::new());
        for (name, weight) in &fixture.tensors {
            let (mut b, mut a) = (weight.dims().to_vec(), weight.dims().to_vec());
            (b[weight.rank() - 1], a[weight.rank() - 2]) = (2, 2);
            factors.push((
                name,
                Var::zeros(b, DType::F32, CPU)?,
                Var::from_tensor(&random(0, &a)?)?,
            ));
        }
        let gradients =
            |layer: &MoeLayer| layer.forward(fixture.xs())?.sqr()?.sum_all()?.backward();
        let of_weights = gradients(&direct)?;
        // With `a` frozen, the tensor comes from one variable, as a cast does.
        for is_frozen in [false, true] {
            let (layer, _) = through(&fixture, |name, weight| {
                let (_, b, a) = factors.iter().find(|each| each.0 == name).unwrap();
                weight
                    + b.matmul(&if is_frozen {
                        a.as_detached_tensor()
                    } else {
                        a.as_tensor().clone()
                    })?
            })?;
            fixture.check(&layer, EXACT)?;
            let got = gradients(&layer)?;
            for (name, b, a) in &factors {
                let whole = of_weights.get(&map.data().lock().unwrap()[*name]).unwrap();
                let expected = whole.contiguous()?.matmul(&a.as_detached_tensor().t()?)?;
                assert_close(got.get(b).unwrap(), &expected, EXACT)?;
            }
        }
    }
    Ok(())
}
