//! Runs GPU plans on the host, with the real kernel sources compiled by clang in either dialect.
//!
//! It shows that the logic of kernels and plans is right. It says nothing of speed, of the vendors'
//! compilers, of memory ordering within a warp, or of races between blocks.

mod compile;
mod lint;
mod memory;
mod runtime;
mod signature;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, ensure};
use candle_moe_ops::hooks::plan::{Binding, Buffer, Launch, Plan, Target};
use candle_moe_ops::hooks::sources::{Dialect, KernelSet};
use candle_moe_ops::hooks::{Executor, with_executor};

use memory::Guarded;

/// Why the emulator cannot run here, if it cannot.
///
/// # Panics
/// If it cannot, and `CANDLE_MOE_NO_SKIP=1`.
pub fn unavailable() -> Option<&'static str> {
    let reason = compile::clang().is_none().then_some("the emulator needs clang 16 or later")?;
    assert!(std::env::var("CANDLE_MOE_NO_SKIP").as_deref() != Ok("1"), "{reason}");
    Some(reason)
}

/// Compiles one variant of a set, and checks it if it is Metal.
pub fn compiles(set: &KernelSet, variant: &str, target: &Target) -> anyhow::Result<()> {
    compile::unit(set, variant, target).map(drop)
}

/// One emulated device.
#[derive(Clone, Debug)]
pub struct Emulator {
    target: Target,
}

impl Emulator {
    pub fn new(target: Target) -> Self {
        Self { target }
    }

    /// Runs `body` with this thread's ops on CPU tensors emulated.
    pub fn scoped<R>(&self, body: impl FnOnce() -> R) -> R {
        with_executor(Rc::new(self.clone()), body)
    }

    fn execute(
        &self,
        plan: &Plan,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
    ) -> anyhow::Result<()> {
        let outputs = plan.outputs.iter().map(|(dtype, len)| len * dtype.size_in_bytes());
        let mut buffers = Vec::new();
        buffers.extend(
            operands
                .iter()
                .enumerate()
                .map(|(i, bytes)| (Buffer::Operand(i), Guarded::copy(bytes))),
        );
        buffers.extend(
            outputs.enumerate().map(|(i, len)| (Buffer::Output(i), Guarded::poisoned(len))),
        );
        buffers.extend(
            plan.scratch
                .iter()
                .enumerate()
                .map(|(i, &len)| (Buffer::Scratch(i), Guarded::poisoned(len))),
        );
        let in_place = plan.outputs.is_empty();
        for launch in &plan.launches {
            let Launch { kernel, bindings, .. } = launch;
            let spoils = |binding: &Binding| matches!(*binding, Binding::Write(Buffer::Operand(i)) if i > 0 || !in_place);
            ensure!(!bindings.iter().any(spoils), "{} may write to an input", kernel.name);
            let uses = |buffer| bindings.iter().filter(|other| other.buffer() == buffer).count();
            let aliases = |binding: &Binding| match *binding {
                Binding::Write(buffer) => buffer != Buffer::Absent && uses(buffer) > 1,
                Binding::Read(_) => false,
            };
            ensure!(
                self.target.dialect != Dialect::Metal || !bindings.iter().any(aliases),
                "{} writes a buffer that is bound twice",
                kernel.name
            );
            self.launch(launch, &buffers).with_context(|| {
                format!("{} in {}", kernel.name, kernel.set.unit(kernel.variant))
            })?;
        }
        let first = if in_place { 0 } else { operands.len() };
        for (result, (_, buffer)) in results.iter_mut().zip(&buffers[first..]) {
            result.copy_from_slice(buffer.bytes());
        }
        Ok(())
    }

    fn launch(&self, launch: &Launch, buffers: &[(Buffer, Guarded)]) -> anyhow::Result<()> {
        let unit = compile::unit(launch.kernel.set, launch.kernel.variant, &self.target)?;
        let (args, shared) =
            (Guarded::copy(&launch.args.bytes), Guarded::poisoned(launch.shared_bytes as usize));
        args.set_writable(false);
        for (name, buffer) in buffers {
            buffer.set_writable(launch.bindings.contains(&Binding::Write(*name)));
        }
        let mut slots = vec![args.address()];
        for binding in &launch.bindings {
            let found = buffers.iter().find(|(name, _)| *name == binding.buffer());
            ensure!(
                found.is_some() || binding.buffer() == Buffer::Absent,
                "no buffer for {binding:?}"
            );
            slots.push(found.map_or(0, |(_, buffer)| buffer.address()));
        }
        let entry = unit.entry(&launch.kernel.name)?;
        slots.extend(signature::check(&entry, launch, self.target.dialect, shared.address())?);

        let named = buffers.iter().map(|(name, buffer)| (format!("{name:?}"), buffer));
        let mut named =
            named.chain([("shared memory".into(), &shared), ("the arguments".into(), &args)]);
        // One dialect goes forwards and the other backwards, so that the table sees both orders.
        let backwards = self.target.dialect == Dialect::Metal;
        if let Err(fault) = runtime::launch(&entry, launch, &slots, &shared, backwards)? {
            let place = fault.address.map(|address| {
                let near = named.find_map(|(name, buffer)| {
                    Some(format!(" {} {name}", buffer.locate(address)?))
                });
                near.unwrap_or_else(|| format!(" at {address:#x}, far from every buffer"))
            });
            anyhow::bail!("{}{}", fault.message, place.unwrap_or_default())
        }
        named.try_for_each(|(name, buffer)| {
            ensure!(buffer.margins_are_intact(), "a write just outside {name}");
            Ok(())
        })
    }
}

impl Executor for Emulator {
    fn target(&self) -> Target {
        self.target
    }

    fn run(
        &self,
        plan: &Plan,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
    ) -> candle_core::Result<()> {
        self.execute(plan, operands, results).map_err(|error| {
            candle_core::Error::Msg(format!("{:?} emulator: {error:#}", self.target.dialect))
        })
    }
}

/// A path in this module's folder.
fn own_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/emulator").join(path)
}
