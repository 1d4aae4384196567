//! The loaders, against blocks that transformers ran and files that llama.cpp's converter wrote.
//! `tests/fixtures/models/make.py` makes both.

mod checkpoints;
mod config;
mod families;
mod fixture;
mod gguf;
mod gguf_layers;
mod gguf_writer;
mod routing_keys;
mod shards;
mod variables;
