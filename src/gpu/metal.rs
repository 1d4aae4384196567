//! Runs a plan on a Metal device.
//!
//! candle's buffers are untracked and its encoder is concurrent: it puts a barrier between two
//! dispatches only if their buffers were declared as inputs and outputs that conflict.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{DType, Error, MetalDevice, MetalStorage, Result, bail};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline, Library};
use objc2::rc::autoreleasepool;
use objc2_metal::{
    MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLGPUFamily, MTLLanguageVersion,
    MTLSize,
};

use super::plan::{Binding, Buffer, Kernel, Plan, Target, WARP};
use crate::spec::Spec;

static SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/metal.rs"));

/// Threadgroup memory comes in multiples of this, and no buffer is made smaller.
const GRANULE: usize = 16;

/// Gives the plan's outputs.
pub(crate) fn run(
    op: &str,
    spec: &Spec,
    main: &MetalStorage,
    others: &[&MetalStorage],
) -> Result<Vec<MetalStorage>> {
    // Metal autoreleases command buffers and encoders, and a Rust thread has no pool that drains.
    autoreleasepool(|_| execute(op, spec, main, others))
}

fn target(device: &MetalDevice) -> Result<Target> {
    let gpu = device.metal_device().as_ref();
    Target {
        max_shared_bytes: gpu.maxThreadgroupMemoryLength() as u32,
        // Earlier families, and the GPUs of virtual machines, do not promise simdgroup matrices.
        plain: !gpu.supportsFamily(MTLGPUFamily::Apple7),
        ..Target::APPLE
    }
    .as_asked()
}

fn execute(
    op: &str,
    spec: &Spec,
    main: &MetalStorage,
    others: &[&MetalStorage],
) -> Result<Vec<MetalStorage>> {
    let device = main.device();
    // All that can fail comes before the first dispatch, and before the encoder's lock is taken.
    let plan = Plan::fitted(op, spec, target(device)?, |kernel, _| {
        Ok(pipeline(op, device, kernel)?.max_total_threads_per_threadgroup() as u32)
    })?;
    let pipelines = plan.launches.iter().map(|launch| pipeline(op, device, &launch.kernel));
    let pipelines = pipelines.collect::<Result<Vec<_>>>()?;
    let allocate = |bytes: usize| {
        let buffer = device.new_buffer(bytes.max(GRANULE), DType::U8, op);
        buffer.map_err(|error| error.context(format!("{op}: cannot allocate {bytes} bytes")))
    };
    let outputs = plan.outputs.iter().map(|&(dtype, len)| {
        Ok(MetalStorage::new(allocate(len * dtype.size_in_bytes())?, device.clone(), len, dtype))
    });
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let scratch = plan.scratch.iter().map(|&bytes| allocate(bytes)).collect::<Result<Vec<_>>>()?;
    // Metal's validation wants room for one element behind every parameter, even an unused one.
    let placeholder = allocate(0)?;

    for (launch, pipeline) in plan.launches.iter().zip(&pipelines) {
        let guard = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = guard.as_ref();
        encoder.set_compute_pipeline_state(pipeline);
        encoder.set_bytes_directly(0, launch.args.bytes.len(), launch.args.bytes.as_ptr().cast());
        for (slot, &binding) in (1..).zip(&launch.bindings) {
            let buffer = match binding.buffer() {
                Buffer::Absent => &*placeholder,
                Buffer::Operand(index) => {
                    let operand = if index == 0 { main } else { others[index - 1] };
                    let is_empty = operand.buffer().length() < operand.dtype().size_in_bytes();
                    if is_empty { &*placeholder } else { operand.buffer() }
                }
                Buffer::Output(index) => outputs[index].buffer(),
                Buffer::Scratch(index) => &scratch[index],
            };
            match binding {
                Binding::Read(_) | Binding::Write(Buffer::Absent) => {
                    encoder.set_input_buffer(slot, Some(buffer), 0)
                }
                Binding::Write(_) => encoder.set_output_buffer(slot, Some(buffer), 0),
            }
        }
        encoder.set_threadgroup_memory_length(
            0,
            (launch.shared_bytes as usize).max(1).next_multiple_of(GRANULE),
        );
        let size = |[width, height, depth]: [usize; 3]| MTLSize { width, height, depth };
        encoder.dispatch_thread_groups(size(launch.grid), size([launch.threads as usize, 1, 1]));
        // The encoder is shared with candle, whose next kernel would inherit the reservation.
        encoder.set_threadgroup_memory_length(0, 0);
    }
    Ok(outputs)
}

pub(crate) fn run_in_place(
    op: &str,
    spec: &Spec,
    main: &mut MetalStorage,
    others: &[&MetalStorage],
) -> Result<()> {
    // `Tensor::copy` on Metal makes a second storage of the same buffer, which the spec cannot see.
    if others.iter().any(|other| other.buffer() == main.buffer()) {
        bail!("{op}: cannot write in place: xs shares its storage with another operand")
    }
    run(op, spec, main, others).map(drop)
}

/// What has been built for each GPU. The lock is free during a build, so that calls whose kernels
/// are ready do not wait for it. Threads that race may each build the same.
struct Cache<K, V>(LazyLock<Mutex<HashMap<(u64, K), V>>>);

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    fn get(&self, device: &MetalDevice, key: K, build: impl FnOnce() -> Result<V>) -> Result<V> {
        let entries = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (device.registry_id(), key);
        if let Some(built) = entries().get(&key) {
            return Ok(built.clone());
        }
        let built = build()?;
        Ok(entries().entry(key).or_insert(built).clone())
    }
}

fn pipeline(op: &str, device: &MetalDevice, kernel: &Kernel) -> Result<ComputePipeline> {
    static LIBRARIES: Cache<&str, Library> = Cache::new();
    static PIPELINES: Cache<(&str, String), ComputePipeline> = Cache::new();
    let (unit, source) = super::find_unit(SOURCES, kernel)?;
    let pipeline = PIPELINES.get(device, (unit, kernel.name.clone()), || {
        let library = LIBRARIES.get(device, unit, || compile(device, source))?;
        let function = library.get_function(&kernel.name, None).map_err(Error::wrap)?;
        let pipeline =
            device.new_compute_pipeline_state_with_function(&function).map_err(Error::wrap)?;
        let width = pipeline.as_ref().threadExecutionWidth();
        if width != WARP as usize {
            bail!("expected a GPU with SIMD-groups of {WARP} threads, got {width}")
        }
        Ok(pipeline)
    });
    pipeline.map_err(|error| error.context(format!("{op}: cannot build {}", kernel.name)))
}

fn compile(device: &MetalDevice, source: &str) -> Result<Library> {
    if !objc2::available!(macos = 13.0, ios = 16.0, ..) {
        bail!("expected macOS 13 or iOS 16 or later, for Metal 3.0")
    }
    let options = MTLCompileOptions::new();
    // The default depends on the system and on the program's SDK. Later versions have more keywords.
    options.setLanguageVersion(MTLLanguageVersion::Version3_0);
    // Fast math drops NaN and infinity. The newer `mathMode` needs macOS 15.
    #[allow(deprecated)]
    options.setFastMathEnabled(false);
    device.new_library_with_source(source, Some(&options)).map_err(Error::wrap)
}
