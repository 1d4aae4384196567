//! Compiles device code for the host on first use, and keeps the objects by a hash of their inputs.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use candle_moe_ops::hooks::plan::Target;
use candle_moe_ops::hooks::sources::{Dialect, KernelSet};
use libloading::Library;

use super::{lint, own_file};

const CUDA_FLAGS: &str = "-x c++ -std=c++17 -include cuda_runtime.h";
/// C++ for OpenCL has Metal's address spaces. Metal is C++14, and has no double.
const METAL_FLAGS: &str = "-x clcpp -cl-std=clc++2021 -cl-no-stdinc \
    -Xclang -cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__cl_clang_function_pointers \
    -Werror=pre-c++17-compat -Werror=unknown-attributes";
/// Sums fuse with products, as on a GPU, and unset local variables are NaN.
const KERNEL_FLAGS: &str = "-O1 -fPIC -fno-strict-aliasing -fno-math-errno -ffp-contract=fast \
    -ftrivial-auto-var-init=pattern -fsanitize=alignment,array-bounds -fsanitize-trap=all \
    -Werror=return-type -Wno-pass-failed -include entry.h -Xclang -fdump-record-layouts -c";
const RUNTIME_FLAGS: &str = "-x c++ -std=c++17 -O2 -fPIC -fno-exceptions -mno-red-zone -c";

/// The first clang that is new enough, and its version. `CANDLE_MOE_CLANG` names one.
pub fn clang() -> Option<&'static (String, String)> {
    static CLANG: LazyLock<Option<(String, String)>> = LazyLock::new(|| {
        let usual =
            ["clang".to_owned()].into_iter().chain((16..=24).rev().map(|v| format!("clang-{v}")));
        let names =
            env::var("CANDLE_MOE_CLANG").map_or_else(|_| usual.collect(), |name| vec![name]);
        names.into_iter().find_map(|name| {
            let version =
                String::from_utf8(Command::new(&name).arg("-dumpversion").output().ok()?.stdout)
                    .ok()?;
            (version.split('.').next()?.parse::<u32>().ok()? >= 16).then_some((name, version))
        })
    });
    CLANG.as_ref()
}

/// Runs clang, and returns what it prints.
fn run_clang(flags: &str, files: &[&Path]) -> Result<String> {
    let output = Command::new(&clang().context("there is no clang")?.0)
        .args(flags.split_whitespace())
        .arg("-I")
        .arg(own_file("include"))
        .args(files)
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A loaded shared object.
pub struct Unit {
    pub library: Library,
    path: PathBuf,
    layouts: Layouts,
}

/// The name and offset of each field of each struct.
type Layouts = HashMap<String, Vec<(String, usize)>>;

/// One kernel of a unit.
pub struct Entry {
    pub run: unsafe extern "C" fn(*const usize),
    /// With its macros expanded.
    pub signature: &'static str,
    pub max_threads: u32,
    pub args_bytes: u32,
    pub layouts: &'static Layouts,
}

impl Unit {
    pub fn entry(&'static self, name: &str) -> Result<Entry> {
        type Describe = unsafe extern "C" fn(*mut [u32; 2]) -> *const c_char;
        let mut sizes = [0; 2];
        // SAFETY: `entry.h` defines both functions with these types, the text is a literal, and the
        // library is never unloaded.
        let (run, signature) = unsafe {
            let describe = self.library.get::<Describe>(format!("emu_describe_{name}").as_bytes());
            let signature =
                CStr::from_ptr(describe.context("there is no such kernel")?(&mut sizes));
            (*self.library.get(format!("emu_run_{name}").as_bytes())?, signature.to_str()?)
        };
        Ok(Entry {
            run,
            signature,
            max_threads: sizes[0],
            args_bytes: sizes[1],
            layouts: &self.layouts,
        })
    }
}

/// Reads `-fdump-record-layouts`, whose lines are `offset | declaration`, indented by depth.
fn parse_layouts(dump: &str) -> Layouts {
    let records = dump.split("*** Dumping AST Record Layout").filter_map(|record| {
        let mut lines = record.lines().filter_map(|line| line.split_once(" | "));
        let name = lines.next()?.1.strip_prefix("struct ")?;
        let fields = lines.filter_map(|(offset, field)| {
            let field = field.strip_prefix("  ").filter(|field| !field.starts_with(' '))?;
            Some((field.rsplit(' ').next()?.to_owned(), offset.trim().parse().ok()?))
        });
        Some((name.to_owned(), fields.collect()))
    });
    records.collect()
}

/// Loads `source` compiled with `flags`, and builds it first unless an earlier run did.
fn build(
    name: &str,
    source: &str,
    flags: &str,
    runtime: Option<&Unit>,
    check: impl FnOnce(&Path) -> Result<()>,
) -> Result<Unit> {
    let mut hasher = DefaultHasher::new();
    (source, flags, clang(), runtime.map(|unit| &unit.path), include_str!("lint.rs"))
        .hash(&mut hasher);
    let headers = fs::read_dir(own_file("include"))?;
    let mut headers = headers.map(|file| fs::read(file?.path())).collect::<Result<Vec<_>, _>>()?;
    headers.sort();
    headers.hash(&mut hasher);
    let cache = env::current_exe()?.with_file_name("emulator");
    let path = cache.join(format!("{name}-{:016x}.so", hasher.finish()));
    let layouts = path.with_extension("layouts");
    if !path.exists() {
        fs::create_dir_all(&cache)?;
        // Renamed into place at the end, as other processes may be building the same.
        let folder = tempfile::tempdir_in(&cache)?;
        let [text, object, dump, linked] =
            ["source", "object.o", "dump", "linked"].map(|file| folder.path().join(file));
        fs::write(&text, source)?;
        let to = Path::new("-o");
        fs::write(&dump, run_clang(flags, &[&text, to, &object])?)?;
        check(&text)?;
        let mut files = vec![&*object, Path::new("-lm"), to, &linked];
        files.extend(runtime.map(|unit| &*unit.path));
        run_clang("-shared -Wl,-Bsymbolic,-z,defs", &files)?;
        fs::rename(dump, &layouts)?;
        fs::rename(linked, &path)?;
    }
    // SAFETY: only the runtime has a constructor, and it just installs signal handlers.
    let library = unsafe { Library::new(&path) }?;
    Ok(Unit { library, path, layouts: parse_layouts(&fs::read_to_string(layouts)?) })
}

type Built = OnceLock<Result<Unit>>;

fn once(cell: &'static Built, build: impl FnOnce() -> Result<Unit>) -> Result<&'static Unit> {
    cell.get_or_init(build).as_ref().map_err(|error| anyhow!("{error:#}"))
}

pub fn runtime() -> Result<&'static Unit> {
    static RUNTIME: Built = OnceLock::new();
    once(&RUNTIME, || {
        let source = fs::read_to_string(own_file("runtime.cpp"))?;
        build("runtime", &source, RUNTIME_FLAGS, None, |_| Ok(()))
    })
}

/// One variant of `set`. A file in `models/` stands in for the one of that path in `kernels/`.
pub fn unit(set: &KernelSet, variant: &str, target: &Target) -> Result<&'static Unit> {
    static UNITS: LazyLock<Mutex<HashMap<String, &'static Built>>> = LazyLock::new(Mutex::default);
    let Target { dialect, compute_capability, .. } = *target;
    ensure!(set.dialects.contains(&dialect), "these kernels are not built for this dialect");
    ensure!(set.variants.contains(&variant), "these kernels have no such variant");
    let name = format!("{}-{dialect:?}{compute_capability}", set.unit(variant));
    let cell =
        *UNITS.lock().unwrap().entry(name.clone()).or_insert_with(|| Box::leak(Box::default()));
    once(cell, || {
        let source = set.source(dialect, variant, |path| {
            let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernels");
            fs::read_to_string(own_file("models").join(path))
                .or_else(|_| fs::read_to_string(kernels.join(path)))
        })?;
        lint::check_text(&source)?;
        let fused = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        let flags = format!("{KERNEL_FLAGS} {}", if fused { "-mfma -mf16c" } else { "" });
        let runtime = Some(runtime()?);
        match dialect {
            Dialect::Cuda => {
                let flags = format!("{CUDA_FLAGS} -D__CUDA_ARCH__={compute_capability}0 {flags}");
                build(&name, &source, &flags, runtime, |_| Ok(()))
            }
            Dialect::Metal => {
                let source = source.replace("[[threadgroup(", "[[threadgroup_slot(");
                build(&name, &source, &format!("{METAL_FLAGS} {flags}"), runtime, |text| {
                    let flags = format!("{METAL_FLAGS} -fsyntax-only -Xclang -ast-dump");
                    lint::check_metal(&run_clang(&flags, &[text])?)
                })
            }
        }
    })
}
