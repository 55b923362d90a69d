//! Products and attention on NVIDIA's matrix units, from compute capability 8.0.
//!
//! Throughout, a lane is `4 * g + t`, as in PTX's description of fragments.

mod attention;
mod band;
mod experts;
mod feeding;
mod finish;
mod mma;
mod operand;
mod packing;
mod ptx;
mod repack;
mod ring;
mod stages;
mod wgmma;

pub use attention::{GeneratedAttention, PromptAttention};
pub use band::Band;
pub use experts::{Blocks, Collect, Deal, Dealing, Scatter};
pub use feeding::Feeding;
pub use finish::Product;
pub use mma::Mma;
pub use operand::{BLOCK_BYTES, Factor, Operand, Prepare};
pub use packing::{Matrix, Packing, Part};
pub use repack::Repack;
pub use wgmma::Wgmma;
