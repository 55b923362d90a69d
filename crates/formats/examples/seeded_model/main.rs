//! Writes a GGUF file of a real model's shape, filled with seeded noise, for timing.
//!
//!     seeded_model llama-1b q4_k_m model.gguf
//!
//! The recipe is `q4_k_m`, `q5_k_m` or any weight type. The file has no tokenizer, and says nothing about quality.

mod model;
mod shapes;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::fs::{self, File};
use std::io::BufWriter;
use std::process::ExitCode;

use assay_formats::gguf::{Listing, Writer};
use assay_formats::{DType, seeded};

use model::Model;
use shapes::SHAPES;

/// Tensors are cut from a pool of this many bytes of blocks, which is quicker than making each block.
const POOL: usize = 16 << 20;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match &arguments[..] {
        [shape, recipe, path] => write(shape, &recipe.to_uppercase(), path),
        _ => Err("usage: seeded_model SHAPE RECIPE FILE".into()),
    };
    outcome.map_or_else(|error| (eprintln!("error: {error}"), ExitCode::FAILURE).1, |()| ExitCode::SUCCESS)
}

fn write(name: &str, recipe: &str, path: &str) -> Result<(), Box<dyn Error>> {
    let names = || SHAPES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let (_, shape) =
        SHAPES.iter().find(|(known, _)| *known == name).ok_or_else(|| format!("the shapes are {}", names()))?;
    let plain = DType::ALL.iter().find(|dtype| dtype.to_string() == recipe).map(|&dtype| [dtype; 2]);
    let types = match recipe {
        "Q4_K_M" => [DType::Q4_K, DType::Q6_K],
        "Q5_K_M" => [DType::Q5_K, DType::Q6_K],
        _ => plain.ok_or_else(|| format!("the recipes are Q4_K_M, Q5_K_M and {:?}", DType::ALL))?,
    };
    let mut model = Model::new(types);
    shape(&mut model);
    let partial = format!("{path}.partial");
    let outcome = fill(&model, &partial).and_then(|()| Ok(fs::rename(&partial, path)?));
    outcome.inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Each block adds less to the residual than is there already, as in a trained model. With one spread for all, the
/// layers would magnify rounding until no two devices agreed.
fn spread(name: &str, shape: &[usize]) -> f32 {
    let keeps_size = 0.5f32.powi(shape[shape.len() - 1].ilog2() as i32 / 2);
    match name {
        "token_embd.weight" | "output.weight" => 1.0,
        _ if ["ffn_down", "attn_output", "ssm_out"].iter().any(|last| name.contains(last)) => keeps_size / 4.0,
        _ => keeps_size,
    }
}

fn vector_value(name: &str, at: usize) -> f32 {
    match name {
        // Mixed signs keep a tied head from always choosing the token that it was given.
        "output_norm.weight" => [0.02, -0.02][at % 2],
        _ if name.ends_with("ssm_a") => -0.1,
        _ => f32::from(!name.ends_with("bias")),
    }
}

fn fill(Model { keys, tensors, .. }: &Model, path: &str) -> Result<(), Box<dyn Error>> {
    let mut writer = Writer::new(BufWriter::new(File::create(path)?), keys, tensors)?;
    let (mut pools, mut rng) = (HashMap::new(), fastrand::Rng::with_seed(0));
    for Listing { name, dtype, shape } in tensors {
        let mut left = dtype.bytes_for(shape.iter().product());
        if let [len] = shape[..] {
            writer.write(bytemuck::cast_slice(&Vec::from_iter((0..len).map(|at| vector_value(name, at)))))?;
            continue;
        }
        let (blocks, spread) = (POOL / dtype.block_bytes(), spread(name, shape));
        let pool = match pools.entry((*dtype, spread.to_bits())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(seeded::tensor("", *dtype, &[blocks, dtype.block_len()], spread, 0)?),
        };
        while left > 0 {
            let cut = &pool.data[rng.usize(..blocks / 2) * dtype.block_bytes()..];
            writer.write(&cut[..left.min(cut.len())])?;
            left = left.saturating_sub(cut.len());
        }
    }
    writer.finish()?;
    Ok(())
}
