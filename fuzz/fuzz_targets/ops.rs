//! The ops' shapes, layouts, ids and options, against the reference. The calls are those of the
//! test `guard`, with the fuzzer's bytes in place of random ones.
#![no_main]


use support::calls;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| calls::check(bytes).unwrap());
