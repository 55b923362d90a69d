//! Puts a model's constants on the device.

use assay_device::{Binding, DeviceInfo, Memory};
use assay_formats::{Bytes, Tensor};
use assay_graph::{Graph, Op, Result, Rope, Value};

use crate::machine::{Machine, device_error};
use crate::packed::Packed;
use crate::place::Constant;
use crate::plan::Planner;

/// Large tensors go up in pieces, so that their pages leave the host early and an interrupt is seen.
const PIECE: usize = 32 << 20;

/// The bytes of a constant that is stored or stacked, in as few pieces as they lie in.
pub fn pieces(graph: &Graph, constant: Constant) -> Vec<Bytes> {
    let op = &graph.node(constant.node()).op;
    let tensors: Vec<&Tensor> = match (constant, op) {
        (Constant::Stored(_, index), _) => vec![&op.weights()[index]],
        (Constant::Stacked(_, role), Op::Experts { experts, .. }) => {
            experts.matrices().iter().map(|own| &own[role]).collect()
        }
        _ => op.weights().iter().collect(),
    };
    let mut pieces = Vec::<Bytes>::new();
    for tensor in tensors {
        if !pieces.last_mut().is_some_and(|last| last.absorb(&tensor.data)) {
            pieces.push(tensor.data.clone());
        }
    }
    pieces
}

/// The page size, if the device can read these bytes where they lie.
fn in_place(device: &DeviceInfo, pieces: &[Bytes]) -> Option<usize> {
    device
        .host_page
        .filter(|_| matches!(pieces, [whole] if whole.is_mapped() && whole.as_ptr().addr().is_multiple_of(2)))
}

/// Bytes between the binding of stored bytes, which is aligned, and the first of them.
pub fn lead(device: &DeviceInfo, pieces: &[Bytes]) -> usize {
    in_place(device, pieces).map_or(0, |_| pieces[0].as_ptr().addr() % 16)
}

fn columns(graph: &Graph, value: Value, part: usize) -> Vec<f32> {
    let Op::Gather { parts, columns } = &graph.node(value).op else { unreachable!("only a gather has columns") };
    let first: usize = parts[..part].iter().map(|&earlier| graph.node(earlier).width).sum();
    let own = |&column: &u32| (column as usize).checked_sub(first).filter(|&own| own < graph.node(parts[part]).width);
    columns.iter().map(|column| own(column).map_or(-1.0, |own| own as f32)).collect()
}

fn rope(graph: &Graph, value: Value) -> &Rope {
    graph
        .node(value)
        .op
        .attention()
        .and_then(|spec| spec.rope.as_ref())
        .expect("only attention with a rotation has turns")
}

pub fn bytes(planner: &Planner, constant: Constant) -> usize {
    let graph = &planner.graph;
    match constant {
        Constant::Stored(..) | Constant::Stacked(..) => {
            let pieces = pieces(graph, constant);
            let len: usize = pieces.iter().map(Bytes::len).sum();
            let whole_pages = |page: usize| (pieces[0].as_ptr().addr() % page + len).next_multiple_of(page);
            in_place(&planner.device, &pieces).map_or(len, whole_pages)
        }
        Constant::Columns(value, _) => graph.node(value).width * 4,
        Constant::Floats(value, index) => graph.node(value).op.weights()[index].shape.iter().product::<usize>() * 4,
        Constant::Packed(value, role) => Packed::new(graph, value, role).bytes(),
        Constant::Turns(value, positions) => positions * rope(graph, value).frequencies.len() * 8,
    }
}

pub fn upload(machine: &mut Machine, planner: &Planner, constant: Constant) -> Result<Binding> {
    let graph = &planner.graph;
    let floats = match constant {
        Constant::Stored(..) | Constant::Stacked(..) => return store(machine, &pieces(graph, constant)),
        Constant::Columns(value, part) => columns(graph, value, part),
        Constant::Floats(value, index) => graph.node(value).op.weights()[index].to_f32(),
        Constant::Turns(value, positions) => {
            let rope = rope(graph, value);
            let turns = |position| {
                (0..rope.frequencies.len()).flat_map(move |pair| <[f32; 2]>::from(rope.turn(position, pair)))
            };
            (0..positions).flat_map(turns).collect()
        }
        Constant::Packed(value, role) => return Packed::new(graph, value, role).upload(machine, planner),
    };
    let binding = machine.alloc(size_of_val(&floats[..]), Memory::Device)?;
    machine.write(binding, &floats).map(|()| binding)
}

pub fn store(machine: &mut Machine, pieces: &[Bytes]) -> Result<Binding> {
    if let Some(page) = in_place(machine.device.info(), pieces) {
        let (pages, added) = pieces[0].from_page_start(page);
        let buffer = machine.device.wrap(pages).map_err(device_error)?;
        return Ok(Binding { buffer, offset: (added - added % 16) as u64 });
    }
    let binding = machine.alloc(pieces.iter().map(|data| data.len()).sum(), Memory::Device)?;
    let mut to = binding;
    for data in pieces {
        for start in (0..data.len()).step_by(PIECE) {
            machine.watch.check()?;
            let piece = data.slice(start..data.len().min(start + PIECE));
            machine.write(to, &piece.read(0..piece.len()))?;
            to.offset += piece.len() as u64;
            piece.release();
        }
    }
    Ok(binding)
}
