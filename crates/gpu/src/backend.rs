//! A graph that is loaded on a GPU: it replays a recording for each shape of step, and guards what comes back.

use std::collections::HashMap;

use assay_device::{Api, Device, DeviceInfo, RecordingId};
use assay_graph::{Backend, Error, Graph, HostOps, Limits, Output, Placement, Result, Step, Value, Want};

use crate::check::{self, Verdict};
use crate::machine::{Machine, device_error};
use crate::place::Place;
use crate::plan::Planner;
use crate::shape::Shape;
use crate::site::{SAMPLE, Site};
use crate::workspace::Workspace;
use crate::{MakeHost, Options, fit, sample};

/// Programs that are kept. There is one for each length of prompt seen, so they are dropped now and then.
const PROGRAMS: usize = 256;
/// Launches in one of Metal's command buffers. The system kills a long one, and the next is encoded while it runs.
const METAL_LAUNCHES: usize = 96;

enum Piece {
    Recording(RecordingId),
    Host(Value),
}

struct Program {
    pieces: Vec<Piece>,
    /// Whether the device summarises the logits.
    samples: bool,
}

pub struct Gpu {
    pub(crate) machine: Machine,
    pub(crate) planner: Planner,
    pub(crate) limits: Limits,
    pub(crate) workspace: Workspace,
    pub(crate) host: Option<Box<dyn HostOps>>,
    make_host: Box<MakeHost>,
    host_bytes: u64,
    programs: HashMap<Shape, Program>,
    /// Set while a new plan is not yet whole, and so for good if that fails.
    broken: Option<String>,
}

/// Plans `graph` for `device`, checks every kernel that the plan can reach, and uploads the weights.
pub fn load(device: Box<dyn Device>, graph: Graph, limits: Limits, options: Options) -> Result<Box<dyn Backend>> {
    let mut gpu = Gpu::new(device, graph, limits, options)?;
    gpu.settle(Vec::new())?;
    gpu.install()?;
    Ok(Box::new(gpu))
}

/// Where `load` would run each op.
pub fn describe(device: Box<dyn Device>, graph: &Graph, limits: Limits, options: Options) -> Result<Vec<Placement>> {
    let mut gpu = Gpu::new(device, graph.clone(), limits, options)?;
    // The graph may be an outline, whose weights are zeros and prove nothing.
    gpu.machine.keeps_passes = false;
    gpu.settle(Vec::new())?;
    Ok(gpu.plan())
}

impl Gpu {
    pub(crate) fn new(device: Box<dyn Device>, graph: Graph, limits: Limits, options: Options) -> Result<Self> {
        let memory_budget = device.info().memory_budget.min(options.device_bytes.unwrap_or(u64::MAX));
        let planner = Planner::new(graph, DeviceInfo { memory_budget, ..device.info().clone() }, &options.disabled)?;
        let machine = Machine::new(device, options.cache_dir.as_deref(), options.watch);
        let (workspace, programs) = Default::default();
        Ok(Self {
            machine,
            planner,
            limits,
            workspace,
            host: None,
            make_host: options.host,
            host_bytes: options.host_bytes,
            programs,
            broken: None,
        })
    }

    pub(crate) fn fit(&mut self) -> Result<()> {
        self.limits = fit::fit(&mut self.planner, self.limits, self.host_bytes)?;
        Ok(())
    }

    /// Fits the plan and bans methods until all that are left pass, and tells the user. `verdicts` are earlier ones.
    fn settle(&mut self, mut verdicts: Vec<Verdict>) -> Result<()> {
        // A model that cannot fit is refused before any kernel is compiled. A replacement may need more room again.
        loop {
            self.fit()?;
            let banned = self.planner.banned.len();
            verdicts.extend(check::settle(&mut self.machine, &mut self.planner, self.limits, true)?);
            if self.planner.banned.len() == banned {
                break;
            }
        }
        self.report(&verdicts);
        fit::spill_notice(&self.planner).inspect(|notice| self.machine.watch.warn(notice));
        let unplaced = self.plan().into_iter().filter(|placed| placed.kernel == "cpu");
        for Placement { op, nodes, .. } in
            unplaced.filter(|placed| verdicts.iter().all(|v| v.op != placed.op || v.reason.is_none()))
        {
            self.machine
                .watch
                .warn(&format!("{op} runs on the CPU ({nodes} nodes): no kernel on this GPU can take it"));
        }
        Ok(())
    }

    fn report(&self, verdicts: &[Verdict]) {
        let plan = self.plan();
        for Verdict { name, op, reason, .. } in verdicts {
            let Some(reason) = reason else { continue };
            let now = plan.iter().filter(|placed| placed.op == *op);
            let now: Vec<_> =
                now.map(|placed| if placed.kernel == "cpu" { "the CPU" } else { &placed.kernel }).collect();
            let (device, now) = (&self.planner.device.name, now.join(" and "));
            self.machine
                .watch
                .warn(&format!("the {op} kernel {name} cannot be used on {device}: {reason}; {op} runs on {now}"));
        }
    }

    /// Allocates and uploads all that the plan needs.
    pub(crate) fn install(&mut self) -> Result<()> {
        let buffers = self.planner.buffers(self.limits);
        self.machine.keep_constants(|constant| buffers.contains_key(&Place::Constant(constant)));
        let constant = |(&place, &bytes): (&Place, &usize)| {
            if let Place::Constant(c) = place { Some((c, bytes as u64)) } else { None }
        };
        let mut constants: Vec<_> = buffers.iter().filter_map(constant).collect();
        // In the graph's order, which reads a file from front to back.
        constants.sort_by_key(|(constant, _)| constant.node());
        let (total, mut done) = (constants.iter().map(|(_, bytes)| bytes).sum(), 0);
        for (constant, bytes) in constants {
            self.machine.constant(&self.planner, constant)?;
            done += bytes;
            self.machine.watch.progress("loading weights", done, total);
        }
        self.workspace.add(&mut self.machine, &buffers, false)?;
        let on_host = self.plan().iter().any(|placed| placed.kernel.starts_with("cpu") && placed.op != SAMPLE);
        self.host = on_host.then(|| (self.make_host)(&self.planner.graph, self.limits)).transpose()?;
        Ok(())
    }

    fn forget_programs(&mut self) {
        for piece in self.programs.drain().flat_map(|(_, program)| program.pieces) {
            if let Piece::Recording(recording) = piece {
                self.machine.device.forget(recording);
            }
        }
    }

    fn record(&mut self, shape: Shape) -> Result<Program> {
        let most = if self.planner.device.api == Api::Metal { METAL_LAUNCHES } else { usize::MAX };
        let stages = self.planner.stages(shape, self.limits);
        let mut pieces = Vec::new();
        for run in stages.chunk_by(|a, b| a.method.is_some() && b.method.is_some()) {
            let mut launches = Vec::new();
            for stage in run {
                launches.extend(self.workspace.launches(&mut self.machine, stage)?);
            }
            for launches in launches.chunks(most) {
                pieces.push(Piece::Recording(self.machine.device.record(launches).map_err(device_error)?));
            }
            pieces.extend(
                (run[0].method.is_none() && run[0].site.op != SAMPLE).then_some(Piece::Host(run[0].site.value)),
            );
        }
        Ok(Program {
            pieces,
            samples: stages.last().is_some_and(|last| last.site.op == SAMPLE && last.method.is_some()),
        })
    }

    /// Returns None if the logits are not finite.
    fn run(&mut self, step: &Step, shape: Shape) -> Result<Option<Vec<Output>>> {
        if !self.programs.contains_key(&shape) {
            if self.programs.len() >= PROGRAMS {
                self.forget_programs();
            }
            let program = self.record(shape)?;
            self.programs.insert(shape, program);
        }
        let Self { machine, planner, workspace, .. } = self;
        let program = &self.programs[&shape];
        workspace.write_table(machine, shape, step)?;
        for piece in &program.pieces {
            match (piece, &mut self.host) {
                (&Piece::Recording(recording), _) => machine.submit(recording)?,
                (&Piece::Host(value), Some(host)) => {
                    machine.watch.check()?;
                    workspace.run_on_host(
                        machine,
                        host.as_mut(),
                        &Site::new(planner, self.limits, shape, value),
                        step,
                    )?;
                }
                (Piece::Host(_), None) => unreachable!("a plan with nodes on the CPU has CPU kernels"),
            }
        }
        machine.finish()?;

        let vocabulary = planner.graph.vocabulary();
        let words = sample::words(vocabulary);
        let mut outputs = Vec::with_capacity(shape.wants);
        for (row, want) in step.wants().enumerate() {
            if let (Want::Token(draw), true) = (want, program.samples) {
                let summary = machine.read(workspace.at(Place::Summary, row * words * 4), words)?;
                let Some(digest) = sample::digest(&summary, draw) else { return Ok(None) };
                if let Some(token) = draw.from_digest(digest) {
                    outputs.push(Output::Token(token));
                    continue;
                }
            }
            let place = Place::Slot(planner.slot(planner.graph.logits()));
            let logits = machine.read(workspace.at(place, row * vocabulary * 4), vocabulary)?;
            if !assay_graph::all_finite(&logits) {
                return Ok(None);
            }
            outputs.push(want.answer(logits));
        }
        Ok(Some(outputs))
    }

    /// Runs a failed step again, stage by stage, and replaces the first kernel that goes wrong.
    fn recover(&mut self, step: &Step, failure: Error) -> Result<Error> {
        let Some(verdict) = check::blame(self, step)? else { return Ok(failure) };
        let cause = format!(
            "the {} kernel {} failed ({})",
            verdict.op,
            verdict.name,
            verdict.reason.as_deref().unwrap_or_default()
        );
        self.broken = Some(format!("{cause}, and could not be replaced"));
        self.replace(verdict).map_err(|error| match error {
            Error::Interrupted => error,
            _ => Error::Device(format!("{cause}, and could not be replaced: {error}")),
        })?;
        self.broken = None;
        Ok(Error::CacheLost)
    }

    fn replace(&mut self, verdict: Verdict) -> Result<()> {
        self.planner.banned.insert(verdict.name);
        self.forget_programs();
        self.workspace.retain(&mut self.machine, |_| false);
        let limits = self.limits;
        self.settle(vec![verdict])?;
        self.install()?;
        if self.limits == limits {
            Ok(())
        } else {
            Err(Error::Memory("the replacement kernels need more of it".into()))
        }
    }
}

impl Backend for Gpu {
    fn device(&self) -> String {
        format!("{} ({})", self.planner.device.name, self.planner.device.driver)
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn plan(&self) -> Vec<Placement> {
        self.planner.placements(self.limits)
    }

    fn step(&mut self, step: &Step) -> Result<Vec<Output>> {
        if let Some(cause) = &self.broken {
            return Err(Error::Device(cause.clone()));
        }
        // An interrupted step may still be running.
        self.machine.finish()?;
        let failure = match self.run(step, Shape::of(step)) {
            Ok(Some(outputs)) => return Ok(outputs),
            Ok(None) => Error::NonFinite("a fault on the GPU that did not repeat".into()),
            Err(Error::Device(cause)) if !self.machine.busy => Error::Device(cause),
            Err(error) => return Err(error),
        };
        Err(self.recover(step, failure).unwrap_or_else(|error| error))
    }

    fn hidden(&mut self, rows: usize) -> Result<Vec<f32>> {
        let value = self.planner.graph.hidden()?;
        let start = self.workspace.at(Place::Slot(self.planner.slot(value)), 0);
        self.machine.read(start, rows * self.planner.graph.node(value).width)
    }

    fn bandwidth(&mut self) -> Result<f64> {
        self.machine.bandwidth()
    }
}
