//! Moves a stage's inputs and outputs between plain rows on the host and their forms on the device.

use assay_graph::{Result, Value};
use assay_kernels::cuda::{Factor, Operand};
use half::{bf16, f16};

use crate::feeds::Feed;
use crate::machine::Machine;
use crate::site::Site;
use crate::workspace::Workspace;

/// Where each column of each of the first eight rows lies. Later eights repeat the pattern further on.
fn layout(operand: Operand) -> Vec<Vec<usize>> {
    (0..8).map(|row| (0..operand.width).map(|column| operand.at(row, column)).collect()).collect()
}

fn row_factor(operand: Operand, factors: &[f32], row: usize) -> f32 {
    let own = &factors[row * operand.factors()..][..operand.factors()];
    match operand.factor {
        Factor::One => 1.0,
        Factor::Unit => own[0],
        Factor::Norm { eps } => (own.iter().sum::<f32>() / operand.width as f32 + eps).sqrt().recip(),
    }
}

pub fn read_feed(machine: &mut Machine, workspace: &Workspace, feed: Feed, rows: usize) -> Result<Vec<f32>> {
    let operand = feed.operand;
    let halves: Vec<u16> = workspace.read(machine, feed.values)?;
    let factors = if operand.factors() > 0 { workspace.read(machine, feed.factors)? } else { Vec::new() };
    let widen = |bits| if operand.bfloat() { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() };
    let (layout, mut values) = (layout(operand), Vec::with_capacity(rows * operand.width));
    for row in 0..rows {
        let (start, factor) = (operand.at(row - row % 8, 0), row_factor(operand, &factors, row));
        values.extend(layout[row % 8].iter().map(|at| widen(halves[start + at]) * factor));
    }
    Ok(values)
}

fn write_feed(machine: &mut Machine, workspace: &Workspace, feed: Feed, values: &[f32]) -> Result<()> {
    let operand = feed.operand;
    let (layout, mut halves) = (layout(operand), vec![0u16; feed.values.bytes / 2]);
    let narrow =
        |value| if operand.bfloat() { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() };
    let mut factors = Vec::new();
    for (row, values) in values.chunks(operand.width).enumerate() {
        // Any factors will do, if they differ, and keep f16 values in range.
        let size = values.iter().fold(1e-20, |size: f32, value| size.max(value.abs()));
        factors.extend(
            (0..operand.factors())
                .map(|i| if operand.bfloat() { (1 + (row + i) % 7 * (row + 9)) as f32 } else { size }),
        );
        let (start, factor) = (operand.at(row - row % 8, 0), row_factor(operand, &factors, row).recip());
        layout[row % 8].iter().zip(values).for_each(|(at, value)| halves[start + at] = narrow(value * factor));
    }
    machine.write(workspace.at(feed.values.place, 0), &halves)?;
    if factors.is_empty() { Ok(()) } else { machine.write(workspace.at(feed.factors.place, 0), &factors) }
}

pub fn write_inputs(machine: &mut Machine, workspace: &Workspace, site: &Site, inputs: &[Vec<f32>]) -> Result<()> {
    site.inputs().into_iter().zip(inputs).enumerate().try_for_each(|(index, (input, values))| match site.fed {
        Some(feed) if index == 0 => write_feed(machine, workspace, feed, values),
        _ => machine.write(workspace.at(site.plain(input).place, 0), values),
    })
}

pub fn read_inputs(machine: &mut Machine, workspace: &Workspace, site: &Site) -> Result<Vec<Vec<f32>>> {
    let read = |(index, input): (usize, Value)| match site.fed {
        Some(feed) if index == 0 => read_feed(machine, workspace, feed, site.rows()),
        _ => workspace.read(machine, site.plain(input)),
    };
    site.inputs().into_iter().enumerate().map(read).collect()
}

pub fn read_output(machine: &mut Machine, workspace: &Workspace, site: &Site) -> Result<Vec<f32>> {
    match site.feeds {
        Some(feed) if !feed.plain => read_feed(machine, workspace, feed, site.rows()),
        _ => workspace.read(machine, site.out()),
    }
}
