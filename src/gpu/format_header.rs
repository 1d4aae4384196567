//! Writes the table of formats as device code, for the kernels that take weights.
//!
//! `build.rs` includes this file, so it uses only `std`.

use std::collections::BTreeMap;

use crate::format::table::{Format, Offset, PANEL_ROWS, RUN_LEN};

/// The enum of formats, a function for each of their properties, and their lookup tables.
pub(super) fn text() -> String {
    let quantised: Vec<_> = Format::all().filter(|format| !format.is_dense()).collect();
    let (last, others) = quantised.split_last().expect("some format is quantised");
    let calls: String = others.iter().map(|format| format!("X({format:?}) ")).collect();
    let mut lines = vec![
        format!("enum : u32 {{ {}, FORMATS }};", Format::IDENTIFIERS.join(", ")),
        format!("enum : u32 {{ PANEL_ROWS = {PANEL_ROWS}, RUN_LEN = {RUN_LEN} }};"),
        format!("enum : u32 {{ FIRST_QUANTISED = {:?} }};", quantised[0]),
        // A switch on a valid format need not test for the last, so that one has a macro of its own.
        format!("#define EACH_QUANTISED(X, LAST) {calls}LAST({last:?})"),
        number("block_len", Format::block_len),
        number("group_len", Format::group_len),
        number("zero_code", |format| format.codes().zero().into()),
        number("max_code", |format| decoded_range(format).1 as usize),
        predicate("is_dense_format", Format::is_dense),
        predicate("has_long_blocks", |format| format.block_len() > RUN_LEN),
        predicate("has_split_scales", |format| !format.is_dense() && format.group_len() < RUN_LEN),
        predicate("has_signed_codes", |format| decoded_range(format).0 < 0),
        predicate("has_offsets", |format| {
            format.codes().zero() != 0 || format.description().offset != Offset::Zero
        }),
    ];
    for format in Format::all().filter(|format| !format.codes().table().is_empty()) {
        let levels: Vec<_> = format.codes().table().iter().map(i8::to_string).collect();
        lines.push(format!("TABLE i8 {format:?}_LEVELS[] = {{{}}};", levels.join(", ")));
    }
    lines.join("\n")
}

/// The least and the greatest code that the device's decoder gives.
fn decoded_range(format: Format) -> (i16, i16) {
    let ((low, high), zero) = (format.codes().range(), i16::from(format.codes().zero()));
    (low + zero, high + zero)
}

fn predicate(name: &str, holds: impl Fn(Format) -> bool) -> String {
    let formats: Vec<_> = Format::all().filter(|&format| holds(format)).collect();
    format!("FN constexpr bool {name}(u32 format) {{ return {}; }}", is_among(&formats))
}

fn number(name: &str, value: impl Fn(Format) -> usize) -> String {
    let mut by_value = BTreeMap::<_, Vec<_>>::new();
    Format::all().for_each(|format| by_value.entry(value(format)).or_default().push(format));
    let arms =
        by_value.iter().map(|(value, formats)| format!("{} ? {value} : ", is_among(formats)));
    format!("FN constexpr u32 {name}(u32 format) {{ return {}0; }}", arms.collect::<String>())
}

/// A condition on `format`. Neighbours are tested as a range, as some kernels test at run time.
fn is_among(formats: &[Format]) -> String {
    let tests = formats.chunk_by(|&a, &b| a as usize + 1 == b as usize).map(|range| match range {
        [first, .., last] if *first as usize == 0 => format!("format <= {last:?}"),
        [first, _, .., last] => format!("(format >= {first:?} && format <= {last:?})"),
        _ => range.iter().map(|one| format!("format == {one:?}")).collect::<Vec<_>>().join(" || "),
    });
    tests.reduce(|all, test| format!("{all} || {test}")).unwrap_or("false".into())
}
