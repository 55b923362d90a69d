//! Kernels for any GPU: no matrix unit, no bfloat, and groups of 64 threads.

mod attention;
mod choices;
mod conv;
mod delta;
mod drain;
mod indexer;
mod matvec;
mod rows;
mod summary;
mod values;

pub use attention::Attend;
pub use choices::{Lists, Router, Sinkhorn};
pub use conv::Conv;
pub use delta::DeltaRule;
pub use drain::Drain;
pub use indexer::{Indexing, Select};
pub use matvec::MatVec;
pub use rows::{Embed, Norm, Pick};
pub use summary::Summary;
pub use values::{HeadNorm, Values};

pub use crate::product::Combine;

pub(crate) use values::value;

pub(crate) const WARPS: usize = 2;
pub(crate) const THREADS: usize = WARPS * 32;
