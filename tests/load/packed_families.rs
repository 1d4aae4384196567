//! Every family with its matrices packed, against the same family in the floats that those hold.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_moe_ops::{Checkpoint, Format, MoeLayer, Projection};
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, json};

use crate::fixture::*;

const HIDDEN: usize = 128;
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// The tensors that stand for a matrix `[.., N, K]`, after how their names end, and its floats.
type Packed = (Vec<(&'static str, Tensor)>, Tensor);

fn fp8(seed: u64, dims: &[usize]) -> Result<Packed> {
    let codes = random(seed, dims)?.to_dtype(DType::F8E4M3)?;
    let scales = (random(seed + 1, &[&dims[..dims.len() - 1], &[1]].concat())? * 0.2)?;
    let floats = codes.to_dtype(DType::F32)?.broadcast_mul(&scales)?;
    Ok((vec![("", codes), ("_scale", scales)], floats))
}

fn nvfp4(seed: u64, dims: &[usize]) -> Result<Packed> {
    let (rows, k) = (&dims[..dims.len() - 1], dims[dims.len() - 1]);
    let codes =
        ((random(seed, &[rows, &[k / 2]].concat())? + 1.0)? * 128.0)?.to_dtype(DType::U8)?;
    let scales = (random(seed + 1, &[rows, &[k / 16]].concat())? + 2.0)?.to_dtype(DType::F8E4M3)?;
    let factors = (random(seed + 2, &dims[..dims.len() - 2])? * 0.002)?.affine(1.0, 0.01)?;
    let halves =
        codes.flatten_all()?.to_vec1::<u8>()?.into_iter().flat_map(|byte| [byte & 15, byte >> 4]);
    let levels = halves.map(|code| E2M1[usize::from(code & 7)] * if code < 8 { 1.0 } else { -1.0 });
    let groups = Tensor::from_iter(levels, CPU)?.reshape((factors.elem_count(), (), 16))?;
    let both = scales.to_dtype(DType::F32)?.reshape((factors.elem_count(), (), 1))?;
    let floats = groups.broadcast_mul(&both.broadcast_mul(&factors.reshape(((), 1, 1))?)?)?;
    Ok((vec![("", codes), ("_scale", scales), ("_scale_2", factors)], floats.reshape(dims)?))
}

/// Makes every width in `config` whole blocks.
fn widen(config: &mut Value) {
    for (key, value) in config.as_object_mut().unwrap() {
        let is_width =
            ["intermediate_size", "latent_size", "expert_dim"].iter().any(|end| key.ends_with(end));
        match value {
            Value::Object(_) => widen(value),
            Value::Number(_) if key.ends_with("hidden_size") => *value = json!(HIDDEN),
            Value::Number(size) if is_width && size.as_u64() != Some(0) => *value = json!(64),
            Value::Array(each) if is_width => each.fill(json!(64)),
            _ => {}
        }
    }
}

#[test]
fn every_family_takes_fp8_and_nvfp4_for_any_matrix() -> Result<()> {
    let xs = random(0, &[5, HIDDEN])?;
    let token_ids = Tensor::arange(0u32, 5, CPU)?;
    let run = |layer: &MoeLayer| layer.forward_routed(&xs, &layer.route_tokens(&xs, &token_ids)?);
    for fixture in Fixture::all()? {
        let mut fixture = fixture?;
        // The other cases of `blocks.py` store their matrices as an older family does.
        let own = [
            "aria",
            "deepseek_v4_hashed",
            "inkling2",
            "longcat_flash",
            "mistral_large4",
            "step3p5",
        ];
        let is_repeat = fixture.case.get("default_sums").is_some()
            && !own.iter().any(|name| fixture.folder.ends_with(name));
        if is_repeat || !fixture.config["quantization_config"].is_null() {
            continue;
        }
        widen(&mut fixture.config);
        let (map, config) = (VarMap::new(), fixture.config()?.layer(LAYER).unwrap());
        MoeLayer::load(
            &config,
            VarBuilder::from_varmap(&map, DType::F32, CPU).pp(&fixture.prefix),
        )?;
        let mut shapes = Vec::from_iter(
            map.data()
                .lock()
                .unwrap()
                .iter()
                .map(|(name, var)| (name.clone(), var.dims().to_vec())),
        );
        shapes.sort();
        let is_transposed = ["gpt_oss", "llama4", "aria"]
            .iter()
            .any(|family| fixture.config["model_type"].as_str().unwrap().starts_with(family));
        for (pack, format) in [(fp8 as fn(_, &_) -> _, Format::F8G128), (nvfp4, Format::NVFP4)] {
            let (mut floats, mut packed) = (Tensors::new(), Tensors::new());
            for (seed, (name, dims)) in (0..).step_by(3).zip(&shapes) {
                let is_table = name.ends_with("tid2eid");
                if dims.len() < 2 || name.ends_with("bias") || is_table {
                    let values = random(seed, dims)?;
                    let values = if is_table { values.affine(3.0, 3.0)?.round()? } else { values };
                    for tensors in [&mut floats, &mut packed] {
                        tensors.insert(name.clone(), values.clone());
                    }
                    continue;
                }
                // ModelOpt packs a transposed stack along K, and then transposes each tensor.
                let is_transposed = is_transposed && dims.len() == 3;
                let lay = |tensor: Tensor| match is_transposed && tensor.rank() == 3 {
                    true => tensor.t()?.contiguous(),
                    false => Ok(tensor),
                };
                let upright =
                    if is_transposed { vec![dims[0], dims[2], dims[1]] } else { dims.clone() };
                let (parts, values) = pack(seed, &upright)?;
                floats.insert(name.clone(), lay(values)?);
                for (ending, part) in parts {
                    let infix =
                        if name.ends_with("weight") || ending.is_empty() { "" } else { "_weight" };
                    packed.insert(format!("{name}{infix}{ending}"), lay(part)?);
                }
            }
            fixture.tensors = floats.clone();
            let expected = run(&fixture.load()?)?;
            fixture.tensors = packed;
            for layer in fixture.every_way()? {
                let layer = layer?.exact_activations(true);
                let up = layer.experts().weights(Projection::Up).unwrap();
                assert!(up.format() == format || up.dims().2 < HIDDEN, "{}", up.format());
                assert_close(&run(&layer)?, &expected, EXACT)?;
            }
            let checkpoint = Checkpoint::open(fixture.save()?)?;
            for (name, floats) in &floats {
                assert_close(&checkpoint.tensor(name, CPU)?, floats, 1e-12)?;
            }
        }
    }
    Ok(())
}
