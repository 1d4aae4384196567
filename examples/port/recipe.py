"""Ports candle-transformers' Qwen3-MoE by the steps of docs/porting.md.

Usage: recipe.py FOLDER. It writes the ported files there, and prints the lines that it changed in each.
"""

import difflib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ATTEND = """let heads = CausalAttention::new().forward(&q, &k, &v)?;
        heads.transpose(1, 2)?.flatten_from(2)?.apply(&self.{output})
    }}
"""
CLEAR = """
impl GGUFQWenMoE {
    pub fn clear_kv_cache(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.self_attn.kv_cache.reset());
    }
}
"""


def models_folder() -> Path:
    """In cargo's copy of the version that Cargo.lock names."""
    cargo, here = os.environ.get("CARGO", "cargo"), Path(__file__).parent
    command = [cargo, "metadata", "--format-version=1", "--filter-platform=host-tuple"]
    packages = json.loads(subprocess.check_output(command, cwd=here))["packages"]
    package = next(p for p in packages if p["name"] == "candle-transformers")
    return Path(package["manifest_path"]).parent / "src" / "models"


class Copy:
    """A model's file, to be edited."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.original = self.text = path.read_text(encoding="utf-8")

    def change(self, pattern: str, new: str) -> None:
        self.text, count = re.subn(pattern, new, self.text, flags=re.DOTALL)
        if count == 0:
            sys.exit(f"{self.path.name} no longer has `{pattern}`")

    def between(self, start: str, end: str, new: str = "") -> None:
        """Replaces the text from `start` up to the next `end`."""
        self.change(f"{start}.*?(?={end})", new)

    def use(self, items: str) -> None:
        self.text = f"use candle_moe_ops::{items};\n{self.text}"

    def use_our_cache(self) -> None:
        self.change(r"kv_cache::ConcatKvCache, |use [\w:]+ConcatKvCache;\n", "")
        self.change(r"ConcatKvCache::new\(2\)", "KvCache::new()")
        self.change("ConcatKvCache", "KvCache")

    def use_our_rope(self) -> None:
        self.change("candle_nn::rotary_emb::", "candle_moe_ops::nn::")

    def use_our_layers(self) -> None:
        self.change(r"use crate::\{.*?\n\};\n", "")
        self.use("nn::{Linear, RmsNorm, linear_b, linear_no_bias, rms_norm}")
        self.change("RmsNorm::new", "rms_norm")
        self.change("Linear::from_weights", "Linear::new")

    def save(self, folder: Path) -> None:
        text = self.text.replace("crate::", "candle_transformers::")
        (folder / self.path.name).write_text(text, encoding="utf-8")
        lines = difflib.ndiff(self.original.splitlines(), text.splitlines())
        marks = [line[0] for line in lines]
        print(f"{self.path.name}: {marks.count('+')} written, {marks.count('-')} cut")


def attention(file: Copy) -> None:
    file.use_our_layers()
    file.use_our_rope()
    file.use_our_cache()
    file.use("nn::{CausalAttention, KvCache}")
    file.between(
        "// 6\\.", r"\n +pub\(crate\) fn clear", ATTEND.format(output="o_proj")
    )


def sparse_model(file: Copy) -> None:
    file.use_our_layers()
    file.use("MoeLayer")
    names = "Config as Qwen3Config, Qwen3Attention, Qwen3MLP, Qwen3RotaryEmbedding"
    file.text = f"use super::qwen3::{{{names}}};\n{file.text}"
    file.between(r"#\[derive[^\n]*\nstruct Qwen3MLPExpert", "// MLP or MoE")
    file.change(r"NaiveMoE\(Qwen3SparseMoeBlock\)", "Moe(MoeLayer)")
    file.change(r"Self::NaiveMoE", "Self::Moe")
    file.change(r"\n +(Self::)?FusedMoE\([^\n]*", "")
    file.between(
        "let moe_cfg",
        r"\n\n +let ln1",
        """let feed_forward = match moe(layer_idx)? {
            Some(layer) => Qwen3FeedForward::Moe(layer),
            None => Qwen3FeedForward::Mlp(Qwen3MLP::new(&cfg.into(), vb.pp("mlp"))?),
        };""",
    )
    file.change(
        r"vb: VarBuilder(?=,\n|\))",
        "vb: VarBuilder, moe: &dyn Fn(usize) -> Result<Option<MoeLayer>>",
    )
    file.change(r"(vb_l\.pp\(i\)|vb\.clone\(\))", r"\1, moe")


def quantized_model(file: Copy) -> None:
    rotary = Copy(file.path.with_name("quantized_qwen3.rs"))
    rotary.change(r"\A.*?(pub struct RotaryEmbedding.*?\n\}.*?\n\}\n).*", r"\1")
    file.original += rotary.text
    rotary.use_our_rope()
    # A half type would round the positions.
    rotary.change(r"to_dtype\(dtype\)", "to_dtype(DType::F32)")
    file.text += rotary.text + CLEAR
    file.change(r"reshape\(\(1, (?=seq_len|self)", "reshape((b, ")

    file.change(
        r"use (super::|crate::|candle::quantized|candle_nn::Linear)[^\n]*\n", ""
    )
    file.change(r"\{Embedding, Module\}", "Module")
    file.use("nn::{CausalAttention, Embedding, KvCache, Linear, RmsNorm}")
    file.use("{Checkpoint, MoeLayer}")
    file.use_our_cache()
    file.change("QMatMul", "Linear")

    file.change(r"<R: [^>]*>", "")
    file.change(r"gg: &mut Gguf<R>|ct: [^\n]*\n +reader: &mut R", "gg: &Checkpoint")
    file.change(r" +let mut gg[^\n]*\n", "")
    file.change("&mut gg", "gg")
    file.change(r"metadata\(\)\.get\(s\)", "gguf().and_then(|file| file.metadata(s))")
    file.change(r'qmatmul\(([^\n]*?)\.weight("\)?)', r"linear(\1\2, device")
    file.change(
        r"gg\.rms_norm\(([^\n]*?), (\w+)\)\?",
        r"RmsNorm::new(gg.tensor(\1, device)?, \2)",
    )
    file.between(
        r"let tok_embeddings = gg",
        r"\n +let norm",
        'let tok_embeddings = gg.embedding("token_embd", device)?;',
    )
    file.change(r"tok_embeddings: Embedding::new[^\n]*", "tok_embeddings,")
    file.between(
        "let output = match",
        r"\n\n",
        """let output = match gg.contains("output.weight") {
            true => gg.linear("output", device)?,
            false => tok_embeddings.tied_head(),
        };""",
    )
    # `Checkpoint::linear` has added the biases.
    file.between(" +let attention_bq = gg", " +let attention_wo")
    file.between(r" +let q = if let Some\(bq", r" +let q = q\n")
    file.change(r" +attention_b[qkv][:,][^\n]*\n", "")
    file.between(
        "let k = repeat_kv", r"\}\n\nstruct", ATTEND.format(output="attention_wo")
    )
    file.change(r"\.apply\(&self\.attention_wo", r".to_dtype(in_dtype)?\g<0>")

    file.change(r"\(FusedMoeGGUF\)", "(MoeLayer)")
    file.change(r"m\.forward\(xs, is_prefill\)", "m.forward(xs)")
    file.between(" +let expert_shared", " +let tok_embeddings")
    file.between(
        r"if moe_cfg\.num_experts",
        r" +MoeOrMlp::FusedMoe\(moe",
        "if let Some(moe) = gg.moe_layer(layer_idx, device)? {\n",
    )


def main() -> None:
    models, folder = models_folder(), Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, port in [
        ("qwen3.rs", attention),
        ("qwen3_moe.rs", sparse_model),
        ("quantized_qwen3_moe.rs", quantized_model),
    ]:
        file = Copy(models / name)
        port(file)
        file.save(folder)


if __name__ == "__main__":
    main()
