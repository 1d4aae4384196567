//! Chooses the instruction set at run time.

use std::sync::OnceLock;

use candle_core::{Result, bail};

#[cfg(target_arch = "aarch64")]
use super::simd::neon::{self, Neon};
use super::simd::{Kernel, portable::Portable};
#[cfg(target_arch = "x86_64")]
use super::simd::{avx2::Avx2, avx512::Avx512};

const VARIABLE: &str = "CANDLE_MOE_ISA";

macro_rules! tiers {
    ($($name:literal $(on $arch:literal)?: $variant:ident($token:ty) = $detect:expr;)*) => {
        /// An instruction set that this CPU has.
        #[derive(Clone, Copy)]
        pub(crate) enum Tier {
            $($(#[cfg(target_arch = $arch)])? $variant($token),)*
        }

        impl Tier {
            /// Every architecture's, best first.
            pub const NAMES: &[&str] = &[$($name),*];

            pub fn detect(name: &str) -> Option<Self> {
                match name {
                    $($(#[cfg(target_arch = $arch)])? $name => $detect.map(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $($(#[cfg(target_arch = $arch)])? Self::$variant(_) => $name,)*
                }
            }

            pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
                match self {
                    $($(#[cfg(target_arch = $arch)])? Self::$variant(s) => kernel.run(s),)*
                }
            }
        }
    };
}

tiers! {
    "avx512" on "x86_64": Avx512(Avx512) = Avx512::detect(true).map(Avx512::with_any_bf16);
    "avx512-vnni" on "x86_64": Avx512Vnni(Avx512) = Avx512::detect(true);
    "avx512-bw" on "x86_64": Avx512Bw(Avx512) = Avx512::detect(false);
    "avx-vnni" on "x86_64": AvxVnni(Avx2) = Avx2::detect(true);
    "avx2" on "x86_64": Avx2(Avx2) = Avx2::detect(false);
    "neon-i8mm" on "aarch64": NeonI8mm(Neon) = Neon::detect(neon::I8MM);
    "neon-dotprod" on "aarch64": NeonDotprod(Neon) = Neon::detect(neon::DOTPROD);
    "neon" on "aarch64": Neon(Neon) = Neon::detect(neon::PLAIN);
    "portable": Portable(Portable) = Some(Portable);
}

#[cfg(feature = "_test-hooks")]
thread_local! {
    static OVERRIDE: std::cell::Cell<Option<Tier>> = const { std::cell::Cell::new(None) };
}

impl Tier {
    pub fn named(name: &str) -> Result<Self> {
        match Self::detect(&name.to_ascii_lowercase()) {
            Some(tier) => Ok(tier),
            None => {
                let here: Vec<_> = Self::available().map(Self::name).collect();
                bail!(
                    "{VARIABLE}={name}: the tiers are {}, of which this CPU runs {}",
                    Self::NAMES.join(", "),
                    here.join(", ")
                )
            }
        }
    }

    pub fn available() -> impl Iterator<Item = Self> {
        Self::NAMES.iter().filter_map(|name| Self::detect(name))
    }

    /// The best tier, or the one that `CANDLE_MOE_ISA` named when it was first read.
    pub fn current() -> Result<Self> {
        static CHOICE: OnceLock<std::result::Result<Tier, String>> = OnceLock::new();
        #[cfg(feature = "_test-hooks")]
        if let Some(tier) = OVERRIDE.get() {
            return Ok(tier);
        }
        let choice = CHOICE.get_or_init(|| match std::env::var_os(VARIABLE) {
            Some(name) if !name.is_empty() => {
                Self::named(&name.to_string_lossy()).map_err(|error| error.to_string())
            }
            _ => Ok(Self::available().next().unwrap_or(Self::Portable(Portable))),
        });
        choice.clone().map_err(candle_core::Error::Msg)
    }

    /// Runs `body` with this thread's ops on this tier.
    #[cfg(feature = "_test-hooks")]
    pub fn scoped<R>(self, body: impl FnOnce() -> R) -> R {
        struct Restore(Option<Tier>);
        impl Drop for Restore {
            fn drop(&mut self) {
                OVERRIDE.set(self.0);
            }
        }
        let _restore = Restore(OVERRIDE.replace(Some(self)));
        body()
    }
}
