//! Names for device memory, so that a plan can be made, sized and checked before anything is allocated.

use assay_graph::Value;

use crate::shape::Section;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Constant(Constant),
    Table(Section),
    /// Plain f32 rows, in a slot of `Graph::slots`.
    Slot(usize),
    /// The input of products, in a slot of `feeds`. Its padding is never written, and stays zero.
    Operand {
        slot: usize,
        width: usize,
        stacked: bool,
    },
    Factors {
        slot: usize,
    },
    /// What a node keeps from step to step, by number.
    Kept(Value, usize),
    /// Memory that lasts for one stage, by name.
    Scratch(&'static str),
    /// Counters that kernels find at zero, and leave so.
    Counts,
    /// What sampling hands to the host.
    Summary,
}

/// Memory that is written once, when it is first bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    /// A weight of a node, as its file holds it.
    Stored(Value, usize),
    /// The matrices of a node's experts or heads that have the role of this one, one after another.
    Stacked(Value, usize),
    /// For each column of a gather, its column in this input, or -1.
    Columns(Value, usize),
    /// A weight of a node, as f32.
    Floats(Value, usize),
    /// The weights of a product, or those of one role of a node's experts, as CUDA's records.
    Packed(Value, usize),
    /// Cosines and sines of an attention node, for so many positions.
    Turns(Value, usize),
}

/// A buffer of a launch, with the bytes that the launch may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arg {
    pub place: Place,
    pub bytes: usize,
}

impl Constant {
    pub fn node(self) -> Value {
        let (Self::Stored(node, _)
        | Self::Stacked(node, _)
        | Self::Columns(node, _)
        | Self::Floats(node, _)
        | Self::Packed(node, _)
        | Self::Turns(node, _)) = self;
        node
    }
}

impl Arg {
    /// For a parameter that this variant of a kernel ignores.
    pub const UNUSED: Self = Self { place: Place::Scratch("unused"), bytes: 16 };
}

impl Place {
    /// The place that stands for the buffer which holds this one.
    pub fn buffer(self) -> Self {
        if let Place::Table(_) = self { Place::Table(Section::Rows) } else { self }
    }

    pub fn starts_zeroed(self) -> bool {
        matches!(self, Place::Counts) || matches!(self, Place::Operand { width, .. } if width % 256 != 0)
    }
}
