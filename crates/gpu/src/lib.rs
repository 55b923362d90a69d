//! Runs a graph on a GPU.
//!
//! The planner binds each node to the best method that is not banned. Every kernel that the plan can reach is
//! compiled, held against its pipeline's limits and checked against the reference; a method that fails is banned, and
//! the plan is made again. A node with no method left runs on the CPU.

mod backend;
mod check;
mod disk;
mod feeds;
mod fit;
mod machine;
mod methods;
mod packed;
mod pipelines;
mod place;
mod plan;
mod sample;
mod shape;
mod site;
mod survey;
mod weights;
mod workspace;

use std::path::PathBuf;

use assay_graph::{Graph, HostOps, Limits, Result, Watch};

pub use backend::{describe, load};
pub use survey::{check, sources};

/// Makes the CPU's kernels, for nodes that the GPU cannot run.
pub type MakeHost = dyn Fn(&Graph, Limits) -> Result<Box<dyn HostOps>> + Send;

pub struct Options {
    /// Names of kernels, or of ops, that must not run on the GPU.
    pub disabled: Vec<String>,
    /// Where compiled kernels and passed checks are kept.
    pub cache_dir: Option<PathBuf>,
    /// The most device memory to use, if less than the device offers.
    pub device_bytes: Option<u64>,
    /// The most weights that may stay on the CPU if the device is too small. With 0, such a model is refused.
    pub host_bytes: u64,
    pub host: Box<MakeHost>,
    pub watch: Watch,
}
