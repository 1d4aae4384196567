//! A layer that is spread over the ranks: each runs its shard, and all get the sum.

use std::rc::Rc;

use candle_core::{Device, Module, Result, Tensor};
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::CommunicatorCollectives;

use crate::job::Job;

/// Adds up one F32 tensor from each rank.
pub enum AllReduce {
    /// Through host memory, from any device.
    Mpi,
    #[cfg(feature = "nccl")]
    Nccl(crate::nccl::Nccl),
}

impl AllReduce {
    /// Every rank must call this, with the same kind of device.
    #[cfg_attr(not(feature = "nccl"), allow(unused_variables))]
    pub fn new(job: &Job, device: &Device) -> anyhow::Result<Self> {
        #[cfg(feature = "nccl")]
        if let Device::Cuda(device) = device {
            return Ok(Self::Nccl(crate::nccl::Nccl::new(job, device)?));
        }
        Ok(Self::Mpi)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Mpi => "MPI",
            #[cfg(feature = "nccl")]
            Self::Nccl(_) => "NCCL",
        }
    }

    fn sum(&self, part: &Tensor) -> Result<Tensor> {
        match self {
            Self::Mpi => {
                let mine = part.flatten_all()?.to_vec1::<f32>()?;
                let (world, mut sum) = (SimpleCommunicator::world(), vec![0f32; mine.len()]);
                world.all_reduce_into(&mine[..], &mut sum[..], SystemOperation::sum());
                Tensor::from_vec(sum, part.shape(), part.device())
            }
            #[cfg(feature = "nccl")]
            Self::Nccl(nccl) => part.contiguous()?.apply_op1_no_bwd(nccl),
        }
    }
}

pub struct SpreadLayer {
    pub shard: Box<dyn Module>,
    pub all_reduce: Rc<AllReduce>,
}

impl Module for SpreadLayer {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.all_reduce.sum(&self.shard.forward(xs)?)
    }
}
