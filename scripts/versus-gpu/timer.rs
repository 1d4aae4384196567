//! The median time of a call on cold caches.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

pub struct Timer {
    pub device: Device,
    pub rounds: usize,
    /// Larger than any GPU's cache.
    ballast: Tensor,
}

/// Makes the driver's pool keep what is freed, as PyTorch's allocator does. By default each wait
/// for the GPU empties it, and the next call's time would include mapping its buffers anew.
#[cfg(feature = "cuda")]
fn keep_freed_memory(device: &candle_core::CudaDevice) -> Result<()> {
    use candle_core::cuda::cudarc::driver::sys;

    let (mut pool, mut bytes) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is open, both pointers are to live values, and the attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, device.cuda_stream().context().cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()).result()?;
    }
    Ok(())
}

impl Timer {
    pub fn new(device: Device, rounds: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &device {
            keep_freed_memory(device)?;
        }
        let ballast =
            Tensor::zeros(if device.is_cpu() { 1 } else { 256 << 20 }, DType::F32, &device)?;
        Ok(Self { device, rounds, ballast })
    }

    /// In microseconds.
    pub fn time<T>(&self, call: impl Fn() -> Result<T>) -> Result<f64> {
        call()?;
        let mut times = Vec::new();
        for _ in 0..self.rounds {
            // This also keeps a GPU busy while the host queues the call.
            self.ballast.affine(1.0, 1.0)?;
            times.push(self.once(&call)?);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    /// By device events on CUDA, and by the host's clock elsewhere.
    fn once<T>(&self, call: impl Fn() -> Result<T>) -> Result<f64> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            let stream = device.cuda_stream();
            let timed =
                Some(candle_core::cuda::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT);
            let start = stream.record_event(timed)?;
            let _result = call()?;
            let end = stream.record_event(timed)?;
            end.synchronize()?;
            return Ok(f64::from(start.elapsed_ms(&end)?) * 1e3);
        }
        self.device.synchronize()?;
        let start = std::time::Instant::now();
        let _result = call()?;
        self.device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    }

    /// As a replay of a CUDA graph.
    #[cfg(feature = "cuda")]
    pub fn time_graph<T>(&self, call: impl Fn() -> Result<T>) -> Result<f64> {
        use anyhow::Context;
        use candle_core::cuda::cudarc::driver::sys::{
            CUgraphInstantiate_flags, CUstreamCaptureMode,
        };

        let device = self.device.as_cuda_device()?;
        // candle's own ops upload their strides, which a capture cannot do.
        let _uploads = device.enable_cuda_graph_htod_cache();
        let stream = device.cuda_stream();
        call()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let captured = call().map(drop);
        let graph = stream
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        captured?;
        let graph = graph?.context("nothing was captured")?;
        self.time(|| Ok(graph.launch()?))
    }
}
