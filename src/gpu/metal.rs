//! Runs a plan on a Metal device.
//!
//! candle's buffers are untracked and its encoder is concurrent: it puts a barrier between two
//! dispatches only if their buffers were declared as inputs and outputs that conflict.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{DType, Error, MetalDevice, MetalStorage, Result, bail};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline, Library};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLSize};

use super::plan::{Binding, Buffer, Launch, Plan, Target, WARP};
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
    let device = main.device();
    let target = Target {
        max_shared_bytes: device.metal_device().as_ref().maxThreadgroupMemoryLength() as u32,
        ..Target::APPLE
    }
    .as_asked()?;
    let plan = Plan::new(op, spec, &target)?;

    // All that can fail comes before the first dispatch, and before the encoder's lock is taken.
    let pipelines = plan.launches.iter().map(|launch| {
        pipeline(device, launch)
            .map_err(|error| error.context(format!("{op}: cannot build {}", launch.kernel.name)))
    });
    let pipelines = pipelines.collect::<Result<Vec<_>>>()?;
    let allocate = |bytes: usize| device.new_buffer(bytes.max(GRANULE), DType::U8, op);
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
    if others.iter().any(|other| std::ptr::eq(other.buffer(), main.buffer())) {
        bail!("{op}: cannot write in place: xs shares its storage with another operand")
    }
    run(op, spec, main, others).map(drop)
}

/// What has been compiled for one GPU, by unit and by unit and kernel.
#[derive(Default)]
struct Compiled {
    libraries: HashMap<&'static str, Library>,
    pipelines: HashMap<(&'static str, String), ComputePipeline>,
}

fn pipeline(device: &MetalDevice, launch: &Launch) -> Result<ComputePipeline> {
    static COMPILED: LazyLock<Mutex<HashMap<u64, Compiled>>> = LazyLock::new(Mutex::default);
    let (unit, source) = super::find_unit(SOURCES, &launch.kernel)?;
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let Compiled { libraries, pipelines } = compiled.entry(device.registry_id()).or_default();
    let key = (unit, launch.kernel.name.clone());
    if !pipelines.contains_key(&key) {
        if !libraries.contains_key(unit) {
            let options = MTLCompileOptions::new();
            // Fast math drops NaN and infinity. The newer `mathMode` needs macOS 15.
            #[allow(deprecated)]
            options.setFastMathEnabled(false);
            libraries.insert(
                unit,
                device.new_library_with_source(source, Some(&options)).map_err(Error::wrap)?,
            );
        }
        let function = libraries[unit].get_function(&key.1, None).map_err(Error::wrap)?;
        pipelines.insert(
            key.clone(),
            device.new_compute_pipeline_state_with_function(&function).map_err(Error::wrap)?,
        );
    }
    let pipeline = &pipelines[&key];
    let (width, most) =
        (pipeline.as_ref().threadExecutionWidth(), pipeline.max_total_threads_per_threadgroup());
    if width != WARP as usize || most < launch.threads as usize {
        bail!(
            "expected a GPU with SIMD-groups of {WARP} and threadgroups of {}, got {width} and {most}",
            launch.threads
        )
    }
    Ok(pipeline.clone())
}
