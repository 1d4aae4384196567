//! The sum between GPUs, on candle's stream. MPI only introduces the ranks to each other.

use std::ffi::c_char;

use anyhow::anyhow;
use candle_core::cuda::cudarc::nccl::{Comm, Id, ReduceOp, result::NcclError};
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, CustomOp1, Error, Layout, Result, Shape, bail,
};
use mpi::traits::{Communicator, Root};

use crate::job::Job;

pub struct Nccl(Comm);

impl Nccl {
    pub fn new(job: &Job, device: &CudaDevice) -> anyhow::Result<Self> {
        let failed = |NcclError(code): NcclError| {
            anyhow!("cannot start NCCL, which needs a GPU for each rank: {code:?}")
        };
        let mut id: [c_char; 128] = match job.rank {
            0 => *Id::new().map_err(failed)?.internal(),
            _ => [0; 128],
        };
        job.world.process_at_rank(0).broadcast_into(&mut id[..]);
        let comm = Comm::from_rank(device.cuda_stream(), job.rank, job.ranks, Id::uninit(id));
        Ok(Self(comm.map_err(failed)?))
    }
}

impl CustomOp1 for Nccl {
    fn name(&self) -> &'static str {
        "nccl-all-reduce"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("NCCL: expected a tensor on a CUDA device")
    }

    fn cuda_fwd(&self, part: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some((start, end)) = layout.contiguous_offsets() else {
            bail!("NCCL: expected a contiguous tensor")
        };
        let mine = part.as_cuda_slice::<f32>()?.slice(start..end);
        let mut sum = part.device.alloc_zeros::<f32>(end - start)?;
        self.0
            .all_reduce(&mine, &mut sum, &ReduceOp::Sum)
            .map_err(|NcclError(code)| Error::Msg(format!("NCCL's all-reduce failed: {code:?}")))?;
        Ok((CudaStorage::wrap_cuda_slice(sum, part.device.clone()), layout.shape().clone()))
    }
}
