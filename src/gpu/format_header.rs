//! Writes the table of formats as device code, for the kernels that take weights.
//!
//! `build.rs` includes this file, so it uses only `std`.

use std::collections::BTreeMap;

use crate::format::description::{Bits, Codes, Grid, Offset, PANEL_ROWS, RUN_LEN, Scalar};
use crate::format::table::Format;

/// The enum of formats, a function for each of their properties, and their lookup tables.
pub(super) fn text() -> String {
    let quantised: Vec<_> = Format::all().filter(|format| !format.is_dense()).collect();
    let (ungrouped, grouped) = quantised.split_at(quantised.partition_point(|f| !f.is_grouped()));
    let (last, others) = ungrouped.split_last().expect("some format is quantised");
    let grids: Vec<_> = Format::all().filter(|f| matches!(f.codes(), Codes::Grid(_))).collect();
    let calls =
        |formats: &[Format]| formats.iter().map(|f| format!("X({f:?}) ")).collect::<String>();
    let mut lines = vec![
        format!("enum : u32 {{ {} }};", Format::IDENTIFIERS.join(", ")),
        format!("enum : u32 {{ PANEL_ROWS = {PANEL_ROWS}, RUN_LEN = {RUN_LEN} }};"),
        format!("enum : u32 {{ FIRST_QUANTISED = {:?} }};", quantised[0]),
        format!("enum : u32 {{ FIRST_GROUPED = {:?} }};", grouped[0]),
        // A switch on a valid format need not test for the last, so that one has a macro of its own.
        format!("#define EACH_UNGROUPED(X, LAST) {}LAST({last:?})", calls(others)),
        format!("#define EACH_GRID(X) {}", calls(&grids)),
        "template <u32, u32, u32, u32, u32> struct Bits;".to_owned(),
        "template <u32> struct Grid;".to_owned(),
        number("block_len", Format::block_len),
        number("log2_runs", |format| format.block_len().div_ceil(RUN_LEN).ilog2() as usize),
        number("scale_bytes", |format| format.scale_type().map_or(0, Scalar::bytes)),
        number("group_len", Format::group_len),
        number("zero_code", |format| format.codes().zero().into()),
        number("max_code", |format| decoded_range(format).1 as usize),
        predicate("is_dense_format", Format::is_dense),
        predicate("is_grouped", Format::is_grouped),
        predicate("is_float8", Format::is_float8),
        predicate("has_bf16_scales", |format| format.scale_type() == Some(Scalar::BF16)),
        predicate("has_zero_point", |format| format.description().offset == Offset::ZeroPoint),
        predicate("has_split_scales", |format| !format.is_dense() && format.group_len() < RUN_LEN),
        predicate("has_signed_codes", |format| decoded_range(format).0 < 0),
        predicate("has_offsets", |format| {
            format.codes().zero() != 0 || format.description().offset != Offset::Zero
        }),
    ];
    for format in Format::all().filter(|format| !format.codes().table().is_empty()) {
        let levels: Vec<_> = format.codes().table().iter().map(i8::to_string).collect();
        lines.push(format!("TABLE i8 {format:?}_LEVELS[] = {{{}}};", levels.join(", ")));
        if let Codes::Grid(grid) = format.codes() {
            lines.push(grid_text(format, grid));
        }
    }
    lines.join("\n")
}

/// A format's entries, and its `Grid` as types.
fn grid_text(format: Format, grid: &Grid) -> String {
    let Grid { entries, entry_len, unit, low, high, signs, lowered, scales, .. } = *grid;
    let fields =
        [("Low", low), ("High", high), ("Signs", signs), ("Lowered", lowered), ("Scales", scales)];
    let types = fields.map(|(name, Bits { first, run, pair, item, width })| {
        format!("typedef Bits<{first}, {run}, {pair}, {item}, {width}> {name};")
    });
    let entries: Vec<_> = entries.iter().map(|entry| format!("{entry}u")).collect();
    format!(
        "TABLE u32 {format:?}_GRID[] = {{{}}};\n\
         template <> struct Grid<{format:?}> {{ {} enum : u32 {{ ENTRY_LEN = {entry_len}, UNITS = {} }}; }};",
        entries.join(", "),
        types.join(" "),
        unit.recip(),
    )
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
    by_value.remove(&0);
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
