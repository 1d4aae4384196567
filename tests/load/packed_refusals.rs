//! Quantised checkpoints that cannot be read as the tool meant them.

use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use candle_moe_ops::{Checkpoint, MoeConfig, MoeLayer};
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use crate::fixture::*;
use crate::packed::{CASES, Model, Raw};

const MODULE: &str = "experts.3.up_proj";

fn config_with(quantization: Value) -> Result<candle_core::Result<MoeConfig>> {
    // It counts at the top even where the other keys are nested.
    let mut fixture = Fixture::open("qwen3_vl_moe")?;
    fixture.config["quantization_config"] = quantization;
    Ok(fixture.config())
}

#[test]
fn an_option_that_is_not_supported_is_named_with_its_tool() -> Result<()> {
    let ct = "compressed-tensors";
    let weights =
        |keys| json!({"quant_method": ct, "config_groups": {"group_0": {"weights": keys}}});
    let transform = |location| {
        let groups =
            json!({"R4": {"apply": [{"location": "weight_input"}, {"location": location}]}});
        json!({"quant_method": ct, "transform_config": {"config_groups": groups}})
    };
    #[rustfmt::skip]
    let cases = [
        (json!({"quant_method": "bitsandbytes"}), ["quant_method", "bitsandbytes"]),
        (json!({"bits": 4}), ["missing", "quant_method"]),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), ["fp8's fmt", "e5m2"]),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), ["weight_block_size", "[0, 128]"]),
        (json!({"quant_method": "gptq", "bits": 3}), ["GPTQ", "3 bits"]),
        (json!({"quant_method": "gptq", "group_size": 48}), ["GPTQ", "group_size 48"]),
        (json!({"quant_method": "gptq", "group_size": 128, "desc_act": true}), ["GPTQ", "desc_act"]),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), ["GPTQ's checkpoint_format", "marlin"]),
        (json!({"quant_method": "gptq", "pack_dtype": "int16"}), ["GPTQ's pack_dtype", "int16"]),
        (json!({"quant_method": "awq", "version": "gemv"}), ["AWQ's version", "gemv"]),
        (json!({"quant_method": "awq", "backend": "llm-awq"}), ["AWQ's backend", "llm-awq"]),
        (json!({"quant_method": "auto-round", "data_type": "mx_fp"}), ["auto-round's data_type", "mx_fp"]),
        (json!({"quant_method": "auto-round", "backend": "auto_round:exllamav2"}), ["auto-round's backend", "exllamav2"]),
        (json!({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}), ["auto-round", "rotation_config"]),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}), ["ModelOpt's quant_algo", "W4A16_AWQ"]),
        (json!({"quant_algo": "NVFP4", "group_size": 32}), ["ModelOpt", "group_size 32"]),
        (json!({"quant_method": "fp8", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}), ["ModelOpt", "NVFP4_SVD"]),
        (json!({"bits": 6, "group_size": 64}), ["MLX", "6 bits"]),
        (json!({"bits": 4, "group_size": 64, "mode": "nf4"}), ["MLX's mode", "nf4"]),
        (json!({"quant_method": ct, "format": "marlin-24"}), [ct, "marlin-24"]),
        (json!({"quant_method": ct, "sparsity_config": {"format": "sparse-bitmask"}}), [ct, "sparse-bitmask"]),
        (weights(json!({"num_bits": 2})), [ct, "num_bits"]),
        (weights(json!({"num_bits": 4, "group_size": 16})), [ct, "group_size 16"]),
        (weights(json!({"num_bits": 6, "type": "float", "group_size": 32})), [ct, "num_bits 6"]),
        (weights(json!({"num_bits": 4, "actorder": "group"})), [ct, "actorder"]),
        (transform("input"), [ct, "rotates activations"]),
    ];
    for (keys, words) in cases {
        assert_refused(config_with(keys)?, &[&words[..], &["quantization_config"]].concat());
    }
    for keys in [
        transform("weight_output"),
        weights(json!({"num_bits": 4, "actorder": "static"})),
        weights(json!({"num_bits": 4, "actorder": false})),
        json!({"quant_method": "gptq", "group_size": 128, "desc_act": true, "static_groups": true}),
    ] {
        config_with(keys)??;
    }
    Ok(())
}

#[test]
fn no_part_of_a_matrix_may_be_missing() -> Result<()> {
    #[rustfmt::skip]
    let cases = [
        "ct_int4_g32", "ct_int8_g32_zero_points", "ct_fp8_rows", "ct_nvfp4", "ct_mxfp4", "modelopt_nvfp4",
        "modelopt_fp8", "awq_g64", "auto_round", "mlx_int8_g32", "mlx_mxfp4",
    ];
    for case in cases {
        let whole = Model::new(case, false)?;
        for name in whole
            .tensors
            .keys()
            .filter(|name| name.contains(MODULE) && !name.ends_with("input_scale"))
        {
            println!("{case} without {name}");
            let mut model = whole.clone();
            model.tensors.remove(name);
            model.assert_always_refused(&[MODULE])?;
        }
    }
    Ok(())
}

#[test]
fn a_part_of_another_shape_is_refused() -> Result<()> {
    let shapes: [&[usize]; 6] = [&[0], &[0, 4], &[3, 0], &[7], &[3, 5], &[2, 3, 5]];
    for (case, _) in CASES {
        let mut whole = Model::modules(case)?;
        whole.tensors.retain(|name, _| name.starts_with("up.") && !name.ends_with("input_scale"));
        // One scale for a whole matrix fits codes of any shape.
        let fits_any =
            |name| name == "up.weight" && matches!(case, "ct_fp8_matrix" | "modelopt_fp8");
        for (name, raw) in whole.tensors.iter().filter(|(name, _)| !fits_any(name.as_str())) {
            for dims in shapes {
                let bytes = vec![1; dims.iter().product::<usize>() * raw.dtype.bitsize() / 8];
                let mut model = whole.clone();
                model.tensors.insert(name.clone(), Raw { dims: dims.into(), bytes, ..*raw });
                println!("{case}: {name} as {dims:?}");
                assert_refused(Checkpoint::open(model.save()?)?.linear("up", CPU), &["linear: up"]);
            }
        }
    }
    Ok(())
}

#[test]
fn a_part_that_the_packing_has_no_use_for_is_refused() -> Result<()> {
    for (case, leaf) in [
        ("modelopt_nvfp4", "pre_quant_scale"),
        ("mlx_nvfp4", "global_scale"),
        ("ct_fp8_rows", "weight_zero_point"),
        ("ct_fp8_rows", "weight_scale_inv"),
        ("ct_int4_g32", "weight"),
        ("awq_g64", "biases"),
    ] {
        let (mut model, name) = (Model::new(case, false)?, format!("{MODULE}.{leaf}"));
        model.put(&name, Raw::of(&random(0, &[4])?));
        model.assert_always_refused(&[&name])?;
        let module = format!("model.layers.0.mlp.{MODULE}");
        assert_refused(Checkpoint::open(model.save()?)?.linear(&module, CPU), &[&name]);
    }
    Ok(())
}

#[test]
fn what_only_the_tensors_show_is_named_too() -> Result<()> {
    let changed = |case, leaf: &str, change: fn(&mut Raw)| {
        let (mut model, name) = (Model::new(case, false)?, format!("{MODULE}.{leaf}"));
        let mut raw = model.take(&name);
        change(&mut raw);
        model.put(&name, raw);
        anyhow::Ok(model)
    };
    changed("gptq_v2_int8", "g_idx", |raw| raw.bytes.rotate_left(4))?
        .assert_always_refused(&["GPTQ", "desc_act", "g_idx"])?;
    let six_bits = |raw: &mut Raw| {
        raw.dims[1] = raw.dims[1] / 8 * 6;
        raw.bytes.truncate(raw.bytes.len() / 8 * 6);
    };
    let model = changed("mlx_int8_g32", "weight", six_bits)?;
    model.assert_always_refused(&["MLX", "6 bits", MODULE])?;
    let name = format!("model.layers.0.mlp.{MODULE}.weight");
    assert_refused(Checkpoint::open(model.save()?)?.tensor(&name, CPU), &["MLX", "bits 8"]);
    for (case, leaf, change, word) in [
        ("ct_nvfp4", "weight_global_scale", (|raw| raw.bytes.fill(0)) as fn(&mut Raw), "finite"),
        ("modelopt_nvfp4", "weight_scale", |raw| raw.bytes[5] = 0xb8, "negative"),
        ("modelopt_fp8", "weight", |raw| raw.bytes[5] = 0x7f, "NaN"),
    ] {
        changed(case, leaf, change)?.assert_always_refused(&[MODULE, word])?;
    }
    for (case, tool) in [("awq_g64", "awq"), ("mlx_int4_g64", "MLX")] {
        let mut model = Model::new(case, false)?;
        model.config.as_object_mut().unwrap().retain(|key, _| !key.starts_with("quantization"));
        model.assert_always_refused(&["the config has no", tool])?;
    }
    Ok(())
}

#[test]
fn a_scale_that_is_a_variable_is_refused() -> Result<()> {
    let model = Model::new("ct_int4_rows", false)?;
    let mut tensors =
        candle_core::safetensors::load(model.save()?.path().join("model.safetensors"), CPU)?;
    let name = format!("model.layers.0.mlp.{MODULE}.weight_scale");
    let variable: Tensor = Var::from_tensor(&tensors[&name])?.into_inner();
    tensors.insert(name.clone(), variable);
    let vb = VarBuilder::from_tensors(tensors, DType::F32, CPU).pp("model.layers.0.mlp");
    let config = MoeConfig::from_json(&model.config.to_string())?;
    assert_refused(MoeLayer::load(&config, vb), &[&name, "tracks gradients"]);
    Ok(())
}
