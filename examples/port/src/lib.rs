//! The files that `recipe.py` makes from candle-transformers' own.
#![allow(unexpected_cfgs, unused, clippy::all, reason = "the recipe changes only what it must")]

pub mod qwen3 {
    include!(concat!(env!("OUT_DIR"), "/qwen3.rs"));
}

pub mod qwen3_moe {
    include!(concat!(env!("OUT_DIR"), "/qwen3_moe.rs"));
}

pub mod quantized_qwen3_moe {
    include!(concat!(env!("OUT_DIR"), "/quantized_qwen3_moe.rs"));
}

/// Compiles the recipe's snippets.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/porting.md")]
mod manual {}
