//! The ops' shapes, layouts, ids and options, against the reference. The calls are those of the
//! test `guard`, with the fuzzer's bytes in place of random ones.
#![no_main]
#![allow(dead_code, reason = "the tests use the rest of their modules")]

#[path = "../../tests/guard/calls.rs"]
mod calls;
#[path = "../../tests/table/compare.rs"]
mod compare;
#[path = "../../tests/guard/draw.rs"]
mod draw;
#[path = "../../tests/table/formats.rs"]
mod formats;
#[path = "../../tests/table/reference.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| calls::check(bytes).unwrap());
