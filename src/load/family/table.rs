//! The families. A row names what differs from its parent.
//!
//! A module's first name is the published one, and its last is transformers' in memory. MLX's lies
//! between them.

use super::DenseLayers::{Enumerated, Flags, Frequency, Leading, SparseStep, TypesOr};
use super::Renormalize::{Always, ByKey};
use super::SharedWidth::{Key, KeyOr, Multiple, Routed};
use super::{
    ActivationRule, Aliases, Architecture, Clamp, DenseLayers, Family, Grouping, INPUT_OUTPUT,
    Latent, PROJECTIONS, Picking, Renormalize, Shared, SharedWeight, SharedWidth, Stacking, Stacks,
};
use crate::spec::Activation;
use crate::spec::Scoring::{Sigmoid, Softmax, SqrtSoftplus};

/// An architecture that stores nothing of its routing but k.
const fn fixed(names: Aliases, renormalize: bool) -> Architecture {
    Architecture {
        stores_scoring: false,
        stores_renormalize: false,
        stores_scale: false,
        renormalize,
        ..stored(names)
    }
}

const fn stored(names: Aliases) -> Architecture {
    Architecture {
        names,
        stores_scoring: true,
        stores_renormalize: true,
        stores_scale: true,
        renormalize: false,
        needs_selection_bias: false,
        others: &[],
    }
}

/// [`stored`], with a selection bias in every layer.
const fn biased(names: Aliases) -> Architecture {
    Architecture { needs_selection_bias: true, ..stored(names) }
}

const fn shared(modules: Aliases, width: SharedWidth) -> Shared {
    Shared { modules, linears: PROJECTIONS, width, weight: SharedWeight::One }
}

/// `shared_experts`, of which there are `count` by default.
const fn counted(keys: Aliases, count: usize) -> Option<Shared> {
    Some(shared(&["shared_experts"], Multiple(keys, count, &[])))
}

const fn first_dense(count: usize) -> DenseLayers {
    Leading("first_k_dense_replace", count)
}

const fn scale(default: f64) -> Option<(Aliases, f64)> {
    Some((&["routed_scaling_factor"], default))
}

impl Family {
    /// The same block under other names.
    const fn named(self, model_types: Aliases, architectures: Aliases) -> Self {
        Self { model_types, gguf: Architecture { names: architectures, ..self.gguf }, ..self }
    }
}

const GATE_UP_DOWN: Aliases = &["experts.gate_up_proj", "experts.down_proj"];
const ROWS: Stacks = (GATE_UP_DOWN, Stacking::Rows);
const COLUMNS: Stacks = (GATE_UP_DOWN, Stacking::Columns);
const SHARED_WIDTH: SharedWidth = Key("shared_expert_intermediate_size");
const SHARED_COUNT: Aliases = &["n_shared_experts", "num_shared_experts"];
const CORRECTION_BIAS: &str = "gate.e_score_correction_bias";
/// A dense MLP that runs beside the block.
const PARALLEL_MLP: Aliases = &["ffn_gate", "ffn_up", "ffn_down", "ffn_norm_exps"];

const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    gguf: fixed(&["llama", "minicpm", "mistral3", "dbrx"], true),
    block: "block_sparse_moe",
    depth_key: "num_hidden_layers",
    count_keys: &["num_local_experts", "num_experts"],
    top_k_keys: &["num_experts_per_tok"],
    width_key: "intermediate_size",
    dense_layers: DenseLayers::None,
    router: &["gate"],
    picking: Picking::TopK,
    scoring: Softmax,
    scoring_key: None,
    renormalize: Always,
    renormalize_keys: &["norm_topk_prob"],
    scale: None,
    grouping: Grouping::None,
    group_count_keys: &["n_group"],
    selection_bias: &[],
    selection_bias_key: None,
    identity_experts: None,
    weighs_input: false,
    input_norms: None,
    expert_scale: None,
    latent: None,
    is_gated: true,
    activation: ActivationRule::Named("hidden_act", "silu"),
    clamp: Clamp::None,
    has_biases: false,
    linear_bias_key: None,
    stacks: &[ROWS],
    shared: None,
    unrelated_keys: &[],
    unused_tensors: &[],
};

const QWEN3: Family = Family {
    block: "mlp",
    count_keys: &["num_experts", "num_local_experts"],
    width_key: "moe_intermediate_size",
    dense_layers: SparseStep(&[]),
    renormalize: ByKey(false),
    ..MIXTRAL.named(&["qwen3_moe"], &["qwen3moe", "rnd1"])
};

const QWEN2: Family = Family {
    model_types: &["qwen2_moe"],
    gguf: fixed(&["qwen2moe"], false),
    shared: Some(Shared { weight: SharedWeight::Gate, ..shared(&["shared_expert"], SHARED_WIDTH) }),
    ..QWEN3
};

const QWEN3_NEXT: Family = Family {
    model_types: &["qwen3_next"],
    gguf: fixed(&["qwen3next"], true),
    renormalize: ByKey(true),
    ..QWEN2
};

const LARA: Family = Family {
    dense_layers: DenseLayers::None,
    shared: Some(shared(&["shared_expert"], SHARED_WIDTH)),
    ..QWEN3_NEXT.named(&["lara_mini"], &[])
};

const GLM4: Family = Family {
    model_types: &["glm4_moe", "glm4v_moe"],
    gguf: biased(&["glm4moe"]),
    count_keys: &["n_routed_experts", "num_local_experts", "num_experts"],
    dense_layers: first_dense(1),
    scoring: Sigmoid,
    renormalize: ByKey(true),
    scale: scale(1.0),
    grouping: Grouping::TopTwoSum(1, 1),
    selection_bias: &[CORRECTION_BIAS],
    shared: counted(&["n_shared_experts"], 1),
    ..QWEN3
};

/// What most newer families start from. It is no row itself.
const GLM_LIKE: Family =
    Family { gguf: stored(&[]), dense_layers: TypesOr(&first_dense(1)), scale: scale(2.5), ..GLM4 };

const DEEPSEEK_V2: Family = Family {
    model_types: &["deepseek_v2", "deepseek_vl_v2"],
    gguf: stored(&["deepseek2"]),
    dense_layers: first_dense(0),
    scoring: Softmax,
    renormalize: Renormalize::InPlaceOfScale,
    grouping: Grouping::ByMethod,
    selection_bias: &[],
    shared: counted(&["n_shared_experts"], 2),
    linear_bias_key: Some("mlp_bias"),
    ..GLM4
};

/// Its GGUF files share V2's architecture, which stores every difference.
const DEEPSEEK_V3: Family = Family {
    model_types: &["deepseek_v3", "kimi_k2"],
    dense_layers: first_dense(3),
    scoring_key: Some(("scoring_func", &[Softmax, Sigmoid])),
    grouping: Grouping::TopTwoSum(8, 4),
    ..GLM_LIKE
};

const DEEPSEEK_V4: Family = Family {
    model_types: &["deepseek_v4"],
    // These two are the selection bias for image tokens.
    gguf: Architecture { others: &["exp_probs_b_vl"], ..biased(&["deepseek4"]) },
    unused_tensors: &["gate.bias_vl"],
    block: "ffn",
    dense_layers: DenseLayers::None,
    picking: Picking::ByTokenAtFirst(3),
    scoring: SqrtSoftplus,
    scoring_key: Some(("scoring_func", &[SqrtSoftplus, Sigmoid])),
    renormalize: Always,
    scale: scale(1.5),
    grouping: Grouping::None,
    selection_bias: &["gate.bias", CORRECTION_BIAS],
    clamp: Clamp::Before { is_shared: true },
    linear_bias_key: Some("mlp_bias"),
    shared: Some(shared(&["shared_experts"], Routed)),
    ..GLM4
};

const SARVAM: Family = Family {
    dense_layers: first_dense(1),
    selection_bias: &["gate.expert_bias", CORRECTION_BIAS],
    shared: counted(SHARED_COUNT, 1),
    ..GLM_LIKE.named(&["sarvam_moe"], &["bailingmoe2"])
};

const LING_SHARED: Shared = shared(
    &["shared_experts"],
    Multiple(SHARED_COUNT, 1, &["moe_shared_expert_intermediate_size"]),
);

const KIMI_LINEAR: Family = Family {
    model_types: &["kimi_linear"],
    gguf: Architecture { stores_renormalize: false, renormalize: true, ..biased(&["kimi-linear"]) },
    block: "block_sparse_moe",
    top_k_keys: &["num_experts_per_token", "num_experts_per_tok"],
    renormalize_keys: &["moe_renormalize", "norm_topk_prob"],
    scale: scale(2.446),
    group_count_keys: &["num_expert_group", "n_group"],
    selection_bias: &[CORRECTION_BIAS, "e_score_correction_bias"],
    latent: Some(Latent {
        width_key: "routed_expert_hidden_size",
        linears: ["routed_expert_down_proj", "routed_expert_up_proj"],
        norm: Some(("latent_moe_use_norm", "routed_expert_norm")),
    }),
    shared: counted(&["num_shared_experts", "n_shared_experts"], 1),
    ..GLM_LIKE
};

/// Sigmoid scores with a selection bias, always renormalised, and no groups. It is no row itself.
const UNGROUPED: Family = Family { renormalize: Always, grouping: Grouping::None, ..GLM_LIKE };

const MINIMAX_M2: Family = Family {
    model_types: &["minimax_m2"],
    gguf: Architecture {
        stores_scoring: true,
        needs_selection_bias: true,
        ..fixed(&["minimax-m2"], true)
    },
    scoring: Sigmoid,
    selection_bias: &["e_score_correction_bias"],
    ..MIXTRAL
};

const GRANITE: Family = Family {
    router: &["router.layer", "router"],
    stacks: &[(&["input_linear.weight", "output_linear.weight"], Stacking::Rows), ROWS],
    ..MIXTRAL.named(&["granitemoe"], &[])
};

const fn granite_shared(width: usize) -> Option<Shared> {
    Some(Shared {
        linears: INPUT_OUTPUT,
        ..shared(&["../shared_mlp"], KeyOr(&["shared_intermediate_size"], width))
    })
}

const GPT_OSS: Family = Family {
    block: "mlp",
    top_k_keys: &["num_experts_per_tok", "experts_per_token"],
    router: &["router"],
    activation: ActivationRule::SwigluOai,
    has_biases: true,
    stacks: &[(GATE_UP_DOWN, Stacking::InterleavedColumns)],
    ..MIXTRAL.named(&["gpt_oss"], &["gpt-oss"])
};

const GEMMA4: Family = Family {
    model_types: &["gemma4"],
    gguf: Architecture { others: PARALLEL_MLP, ..fixed(&["gemma4"], true) },
    block: "",
    top_k_keys: &["top_k_experts"],
    dense_layers: DenseLayers::Unless("enable_moe_block"),
    router: &["router.proj"],
    renormalize: Always,
    input_norms: Some(["router.scale", "pre_feedforward_layernorm_2.weight"]),
    expert_scale: Some("router.per_expert_scale"),
    activation: ActivationRule::Named("hidden_activation", "gelu_pytorch_tanh"),
    ..QWEN3
};

const MISTRAL4: Family = Family {
    dense_layers: first_dense(0),
    scoring: Softmax,
    scale: scale(1.0),
    selection_bias: &[],
    ..GLM_LIKE.named(&["mistral4"], &["mistral4", "xing4_0"])
};

pub(super) static FAMILIES: &[Family] = &[
    MIXTRAL,
    MIXTRAL.named(&["minimax"], &["minimax-01"]),
    Family {
        model_types: &[],
        gguf: Architecture { others: PARALLEL_MLP, ..fixed(&["arctic"], true) },
        ..MIXTRAL
    },
    Family { clamp: Clamp::Before { is_shared: false }, ..MIXTRAL.named(&[], &["maple"]) },
    Family { latent: KIMI_LINEAR.latent, ..MIXTRAL.named(&[], &["maion-coder"]) },
    Family {
        router: &["gate", "router"],
        picking: Picking::Sparsemixer,
        renormalize: Renormalize::Never,
        gguf: fixed(&["phimoe"], false),
        model_types: &["phimoe"],
        ..MIXTRAL
    },
    Family {
        model_types: &["jamba"],
        gguf: fixed(&["jamba"], false),
        block: "feed_forward",
        dense_layers: DenseLayers::Period,
        router: &["router"],
        renormalize: Renormalize::Never,
        ..MIXTRAL
    },
    QWEN2,
    QWEN3,
    Family {
        renormalize: Always,
        stacks: &[(GATE_UP_DOWN, Stacking::RowsOrColumns)],
        ..QWEN3.named(&["qwen3_vl_moe"], &["qwen3vlmoe"])
    },
    Family { renormalize: ByKey(true), ..QWEN3.named(&["qwen3_omni_moe"], &[]) },
    QWEN3_NEXT,
    Family {
        dense_layers: DenseLayers::None,
        renormalize: Always,
        ..QWEN3_NEXT.named(&["qwen3_5_moe"], &["qwen35moe", "clover_moe"])
    },
    Family {
        dense_layers: DenseLayers::None,
        ..QWEN3_NEXT.named(&["qwen4_exp", "qwen4_moe"], &["qwen4exp"])
    },
    Family {
        model_types: &["olmoe", "flex_olmo"],
        gguf: fixed(&["olmoe", "llada-moe"], false),
        width_key: "intermediate_size",
        dense_layers: DenseLayers::None,
        ..QWEN3
    },
    Family {
        model_types: &["mellum"],
        gguf: Architecture { stores_scale: false, renormalize: true, ..stored(&["mellum"]) },
        dense_layers: TypesOr(&DenseLayers::None),
        renormalize: ByKey(true),
        ..QWEN3
    },
    LARA,
    Family {
        model_types: &["flint"],
        gguf: stored(&["flint"]),
        dense_layers: SparseStep(&[0, 1]),
        scoring: Sigmoid,
        ..LARA
    },
    Family {
        model_types: &[],
        gguf: Architecture { stores_scale: true, ..fixed(&["deepseek"], false) },
        grouping: Grouping::None,
        ..DEEPSEEK_V2
    },
    DEEPSEEK_V2,
    Family {
        dense_layers: TypesOr(&first_dense(0)),
        ..DEEPSEEK_V2.named(&["deepseek_ocr2"], &["deepseek2-ocr"])
    },
    Family {
        dense_layers: TypesOr(&first_dense(1)),
        ..DEEPSEEK_V2.named(&["unlimited_ocr", "unlimited-ocr"], &[])
    },
    DEEPSEEK_V3,
    Family {
        dense_layers: TypesOr(&first_dense(3)),
        ..DEEPSEEK_V3.named(&["deepseek_v32"], &["deepseek32"])
    },
    DEEPSEEK_V4,
    Family {
        picking: Picking::ByTokenAtFirst(0),
        renormalize: ByKey(true),
        ..DEEPSEEK_V4.named(&["deepseek_v41"], &["deepseek41"])
    },
    GLM4,
    Family { scale: scale(1.8), ..GLM_LIKE.named(&["glm4_moe_lite"], &[]) },
    Family {
        dense_layers: TypesOr(&first_dense(3)),
        ..GLM_LIKE.named(&["glm_moe_dsa"], &["glm-dsa"])
    },
    Family {
        model_types: &["glm5_next"],
        gguf: biased(&["glm5-next"]),
        dense_layers: TypesOr(&first_dense(3)),
        clamp: Clamp::Before { is_shared: true },
        ..GLM_LIKE
    },
    Family { dense_layers: DenseLayers::None, ..GLM4.named(&["solar_open"], &[]) },
    Family {
        dense_layers: first_dense(0),
        renormalize: ByKey(false),
        scale: scale(1.0),
        shared: counted(&["n_shared_experts"], 0),
        ..GLM_LIKE.named(&["dots1"], &["dots1"])
    },
    Family {
        dense_layers: TypesOr(&Frequency(1)),
        shared: Some(shared(
            &["shared_experts"],
            Multiple(
                &["n_shared_experts"],
                1,
                &["shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"],
            ),
        )),
        ..GLM4.named(&["dots3_note"], &["dots3note"])
    },
    Family { dense_layers: TypesOr(&Frequency(1)), ..GLM_LIKE.named(&["axk2"], &[]) },
    Family { scale: scale(3.66), ..GLM_LIKE.named(&["minicpm5_moe"], &[]) },
    Family {
        selection_bias: &["e_score_correction_bias", CORRECTION_BIAS],
        shared: counted(&["num_shared_experts"], 1),
        ..GLM_LIKE.named(&["exaone_moe"], &["exaone-moe", "k2-horizon"])
    },
    Family {
        model_types: &["beam"],
        gguf: biased(&["beam"]),
        dense_layers: TypesOr(&first_dense(3)),
        grouping: Grouping::TopTwoSum(8, 4),
        shared: None,
        ..GLM_LIKE
    },
    Family {
        model_types: &["mimo_v2_flash", "mimo_v2"],
        gguf: fixed(&["mimo2"], true),
        dense_layers: TypesOr(&Flags(1)),
        shared: None,
        ..GLM4
    },
    SARVAM,
    Family { selection_bias: &[CORRECTION_BIAS], ..SARVAM.named(&["sarvam_mla"], &[]) },
    Family { shared: counted(SHARED_COUNT, 2), ..SARVAM.named(&["param2moe"], &[]) },
    Family {
        dense_layers: first_dense(0),
        scoring: Softmax,
        router: &["gate", "gate.gate_proj", "gate"],
        scoring_key: Some(("score_function", &[Softmax, Sigmoid])),
        scale: scale(1.0),
        selection_bias_key: Some(("moe_router_enable_expert_bias", false)),
        shared: Some(LING_SHARED),
        ..SARVAM.named(&["bailing_moe"], &["bailingmoe"])
    },
    Family {
        model_types: &["bailing_hybrid"],
        gguf: biased(&["bailingmoe3"]),
        top_k_keys: &["num_experts_per_tok", "num_experts_per_token"],
        dense_layers: TypesOr(&first_dense(2)),
        renormalize_keys: &["norm_topk_prob", "moe_renormalize"],
        group_count_keys: &["n_group", "num_expert_group"],
        grouping: Grouping::TopTwoSum(8, 4),
        clamp: Clamp::After,
        shared: Some(LING_SHARED),
        ..SARVAM
    },
    KIMI_LINEAR,
    Family {
        model_types: &["kimi_k3"],
        gguf: Architecture { others: &["ffn_res_score"], ..biased(&["kimi-k3", "kimi-k31"]) },
        activation: ActivationRule::Named("hidden_act", "situ"),
        ..KIMI_LINEAR
    },
    MISTRAL4,
    Family {
        block: "",
        dense_layers: TypesOr(&first_dense(1)),
        renormalize: Always,
        ..MISTRAL4.named(&["mistral_large4"], &["mistral-large4"])
    },
    GRANITE,
    Family {
        shared: granite_shared(0),
        ..GRANITE.named(&["granitemoeshared"], &["granitemoe", "granite"])
    },
    Family {
        shared: granite_shared(1024),
        ..GRANITE.named(&["granitemoehybrid"], &["granitehybrid"])
    },
    Family {
        router: &["router"],
        stacks: &[ROWS],
        shared: granite_shared(0),
        ..GRANITE.named(&["granitemoe_swa"], &["granite_swa"])
    },
    GPT_OSS,
    Family { stacks: &[COLUMNS], ..GPT_OSS.named(&["openai_privacy_filter"], &[]) },
    Family {
        model_types: &["llama4"],
        gguf: fixed(&["llama4"], false),
        block: "feed_forward",
        dense_layers: DenseLayers::Listed,
        router: &["router"],
        scoring: Sigmoid,
        renormalize: Renormalize::Never,
        weighs_input: true,
        stacks: &[COLUMNS],
        shared: Some(shared(&["shared_expert"], Routed)),
        ..MIXTRAL
    },
    GEMMA4,
    Family { dense_layers: DenseLayers::None, ..GEMMA4.named(&["diffusion_gemma"], &[]) },
    Family {
        model_types: &["nemotron_h", "nemotron_h_puzzle"],
        gguf: Architecture { stores_scoring: false, ..biased(&["nemotron_h_moe"]) },
        block: "mixer",
        dense_layers: DenseLayers::Pattern,
        latent: Some(Latent {
            width_key: "moe_latent_size",
            linears: ["fc1_latent_proj", "fc2_latent_proj"],
            norm: None,
        }),
        is_gated: false,
        activation: ActivationRule::Named("mlp_hidden_act", "relu2"),
        linear_bias_key: Some("mlp_bias"),
        stacks: &[(&["experts.up_proj", "experts.down_proj"], Stacking::Rows)],
        shared: Some(shared(
            &["shared_experts"],
            SharedWidth::Positive("moe_shared_expert_intermediate_size"),
        )),
        // It is for the Mamba layers.
        unrelated_keys: &["use_bias"],
        ..GLM4
    },
    MINIMAX_M2,
    Family {
        model_types: &["minimax_m3_vl"],
        gguf: biased(&["minimax-m3"]),
        dense_layers: TypesOr(&Flags(0)),
        scale: scale(2.0),
        selection_bias: &["e_score_correction_bias", CORRECTION_BIAS],
        activation: ActivationRule::SwigluOai,
        shared: Some(shared(&["shared_experts"], Key("shared_intermediate_size"))),
        ..MINIMAX_M2
    },
    Family {
        model_types: &["lfm2_moe"],
        gguf: Architecture { stores_scoring: true, ..fixed(&["lfm2moe"], true) },
        block: "feed_forward",
        dense_layers: Leading("num_dense_layers", 2),
        scoring: Sigmoid,
        renormalize: ByKey(true),
        scale: scale(1.0),
        selection_bias: &["expert_bias"],
        selection_bias_key: Some(("use_expert_bias", true)),
        activation: ActivationRule::Fixed(Activation::Silu),
        ..QWEN3
    },
    Family {
        count_keys: &["moe_num_experts", "num_experts"],
        top_k_keys: &["moe_k", "num_experts_per_tok"],
        dense_layers: DenseLayers::Interval,
        renormalize: Always,
        selection_bias: &[
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ],
        shared: counted(&["moe_num_shared_experts"], 2),
        linear_bias_key: Some("use_bias"),
        ..QWEN3.named(&["ernie4_5_moe"], &["ernie4_5-moe"])
    },
    Family {
        block: "mlp",
        count_keys: &["num_experts", "num_local_experts"],
        top_k_keys: &["moe_topk", "num_experts_per_tok"],
        router: &["gate.wg"],
        shared: Some(shared(&["shared_mlp"], Routed)),
        ..MIXTRAL.named(&["hunyuan_v1_moe"], &["hunyuan-moe"])
    },
    Family {
        router: &["router.gate", "gate"],
        scale: Some((&["router_scaling_factor"], 2.826)),
        selection_bias: &["expert_bias", "e_score_correction_bias"],
        linear_bias_key: Some("mlp_bias"),
        shared: Some(shared(
            &["shared_mlp", "shared_experts"],
            Multiple(&["num_shared_experts"], 1, &[]),
        )),
        ..UNGROUPED.named(&["hy_v3"], &["hy_v3"])
    },
    Family {
        scale: scale(2.827),
        clamp: Clamp::Before { is_shared: false },
        ..GLM_LIKE.named(&["hy_v4", "hy_v4_vl"], &["hy_v4"])
    },
    Family {
        model_types: &["afmoe"],
        gguf: biased(&["afmoe"]),
        dense_layers: Leading("num_dense_layers", 1),
        router: &["router.gate"],
        scale: Some((&["route_scale"], 1.0)),
        selection_bias: &["expert_bias"],
        shared: counted(&["num_shared_experts"], 2),
        ..UNGROUPED
    },
    Family {
        model_types: &["laguna"],
        gguf: biased(&["laguna"]),
        router: &["gate", "gate.proj", "gate"],
        scale: Some((&["moe_routed_scaling_factor"], 1.0)),
        selection_bias: &["experts.e_score_correction_bias", CORRECTION_BIAS],
        shared: Some(shared(&["shared_expert", "shared_experts"], SHARED_WIDTH)),
        ..UNGROUPED
    },
    Family {
        block: "moe",
        count_keys: &["moe_num_experts", "n_routed_experts", "num_local_experts"],
        top_k_keys: &["moe_top_k", "num_experts_per_tok"],
        dense_layers: TypesOr(&Enumerated(3)),
        router: &["gate", "gate.gate", "gate"],
        scale: Some((&["moe_router_scaling_factor"], 1.0)),
        selection_bias: &["router_bias", "gate.router_bias", CORRECTION_BIAS],
        activation: ActivationRule::Fixed(Activation::Silu),
        clamp: Clamp::After,
        linear_bias_key: Some("mlp_bias"),
        stacks: &[
            (&["gate_proj.weight", "up_proj.weight", "down_proj.weight"], Stacking::Rows),
            ROWS,
        ],
        shared: Some(shared(
            &["../share_expert", "share_expert", "shared_experts"],
            KeyOr(&["share_expert_dim", "share_expert_dims"], 1280),
        )),
        ..UNGROUPED.named(&["step3p5", "step3p7"], &["step35"])
    },
    Family {
        model_types: &["inkling2", "inkling2_loop"],
        gguf: Architecture {
            stores_scale: true,
            others: &["ffn_post_conv", "ffn_res_query"],
            ..fixed(&["inkling2", "inkling2_loop"], true)
        },
        dense_layers: DenseLayers::None,
        scoring_key: Some(("scoring_func", &[SqrtSoftplus, Sigmoid])),
        scale: Some((&["route_scale", "routed_scaling_factor"], 8.0)),
        selection_bias: &["gate.bias", CORRECTION_BIAS],
        activation: ActivationRule::SoftCaps,
        stacks: &[(&["experts.w13_weight", "experts.w2_weight"], Stacking::InterleavedRows), ROWS],
        shared: None,
        ..UNGROUPED
    },
    Family {
        depth_key: "num_layers",
        top_k_keys: &["moe_topk", "num_experts_per_tok"],
        width_key: "expert_ffn_hidden_size",
        dense_layers: DenseLayers::None,
        router: &["router.classifier"],
        scoring: Softmax,
        renormalize: Renormalize::Never,
        scale: scale(6.0),
        selection_bias: &["router.e_score_correction_bias"],
        identity_experts: Some(("zero_expert_num", 256)),
        shared: None,
        ..UNGROUPED.named(&["longcat_flash", "longcat_flash_ngram"], &[])
    },
    Family {
        model_types: &["cohere2_moe"],
        gguf: stored(&["cohere2moe"]),
        width_key: "intermediate_size",
        dense_layers: TypesOr(&first_dense(0)),
        scoring_key: Some(("expert_selection_fn", &[Softmax, Sigmoid])),
        renormalize: Renormalize::ByKeyUnlessSoftmax,
        shared: Some(Shared {
            weight: SharedWeight::Average,
            ..shared(&["shared_experts"], Multiple(&["num_shared_experts"], 0, &[]))
        }),
        ..QWEN3
    },
    Family {
        block: "mlp",
        count_keys: &["moe_num_experts"],
        top_k_keys: &["moe_topk"],
        router: &["router"],
        activation: ActivationRule::Fixed(Activation::Silu),
        linear_bias_key: Some("mlp_bias"),
        stacks: &[(&["experts.fc1.weight", "experts.fc2.weight"], Stacking::Columns), COLUMNS],
        shared: counted(&["moe_num_shared_experts"], 2),
        ..MIXTRAL.named(&["aria"], &[])
    },
];

/// Classes whose published configs have no `model_type`, and their families.
pub(super) const UNTYPED: [(&str, &str); 2] = [
    ("LongcatFlashForCausalLM", "longcat_flash"),
    ("LongcatFlashNgramForCausalLM", "longcat_flash"),
];

/// Models whose keys and tensors may fit a family that would get them wrong: their names, and why.
pub(super) const REFUSED: [(Aliases, &str); 3] = [
    (&["kolibri1", "kolibri1_1", "zonos3"], "its selection bias is added to the logits"),
    (&["smallthinker"], "its router and its experts have different inputs"),
    (&["grok"], "its router caps the logits"),
];
