//! Mixtures of experts, as grouped products on matrix units.

use assay_graph::Op;
use assay_kernels::cuda::{Blocks, Collect, Deal, Dealing, Factor, Operand, Packing, Product, Scatter};
use assay_kernels::product::Combine;
use assay_kernels::unpacks;

use super::tiles::{self, Rows};
use super::{Unit, products};
use crate::feeds::{Feed, OWN};
use crate::methods::Method;
use crate::packed::{DOWN, FIRST, Packed};
use crate::place::{Arg, Constant};
use crate::site::{Call, Site};

pub struct Experts(pub Unit);

impl Method for Experts {
    fn name(&self) -> &'static str {
        if self.0 == Unit::Mma { "experts_mma" } else { "experts_wgmma" }
    }

    fn op(&self) -> &'static str {
        "experts"
    }

    fn suits(&self, site: &Site) -> bool {
        let Op::Experts { experts, .. } = &site.node().op else { return false };
        let roles @ [gate, up, _] = &experts.matrices()[0];
        let packs = roles.iter().all(|role| unpacks(role.dtype) && Packing(role.dtype).bfloat());
        self.0.suits(site) && packs && gate.dtype == up.dtype && gate.cols().is_multiple_of(2)
    }

    fn calls(&self, site: &Site) -> Vec<Call> {
        let Op::Experts { x, routes, experts } = &site.node().op else { return Vec::new() };
        let (count, used, width) = (experts.matrices().len(), site.graph().node(*routes).width / 2, site.node().width);
        // Room for half as many rows again as an expert gets on average, so that most fill one block.
        let size = self.0.block_rows(3 * site.class() * used / (2 * count));
        let alone = site.class() == 1;
        let spec = Blocks { experts: count, used, size, dealing: if alone { Dealing::Alone } else { Dealing::Sorted } };
        let (choices, filled) = (site.rows() * used, spec.most(site.rows()));

        let operand = |width| Operand { width, stacked: self.0 == Unit::Wgmma, factor: Factor::One };
        let (routes, places) = (site.plain(*routes), site.scratch("places", choices * 4));
        let blocks = if alone { routes } else { site.scratch("blocks", filled * spec.entry() * 4) };
        let results = site.scratch("experts' outputs", filled * size * width * size_of::<f32>());
        let (input, prepare) = if self.0 == Unit::Mma {
            products::input(site, operand(width))
        } else {
            let input = Feed::new(operand(width), filled * size, OWN[0]);
            let args = [site.plain(*x), places, input.values];
            (input, Some(Call::new(Scatter(spec, input.operand), [choices, 1, 1], &args, &[])))
        };
        let hidden = Feed::new(operand(experts.hidden()), filled * size, OWN[1]);

        let biases = experts.biases().map(|_| site.constant(Constant::Floats(site.value, experts.weights.len() - 1)));
        let product = |role: usize, combine: Combine, from: Feed, to: Option<Feed>| {
            let (matrix, feeds) = (Packed::new(site.graph(), site.value, role).matrix, to.map(|to| to.operand));
            let product =
                Product { matrix, input: from.operand, combine, feeds, routed: Some(spec), biased: biases.is_some() };
            let (packed, none) = (site.constant(Constant::Packed(site.value, role)), Arg::UNUSED);
            let (added, next) = (biases.unwrap_or(none), to.map_or(none, |to| to.values));
            let args = [packed, blocks, from.values, from.factors, added, none, results, next, none];
            let rows = Rows { class: size, blocks: spec.most(site.class()) };
            tiles::call(site, self.0, product, rows, &args, &[site.rows(), 0])
        };
        let deal = (!alone).then(|| Call::new(Deal(spec), [1; 3], &[routes, blocks, places], &[choices, filled]));
        let collect = Collect { blocks: spec, width };
        let rest = [
            product(FIRST, Combine::Gate(experts.activation), input, Some(hidden)),
            product(DOWN, Combine::Keep, hidden, None),
            Call::new(collect, collect.groups(site.rows()), &[results, routes, places, site.out()], &[]),
        ];
        deal.into_iter().chain(prepare).chain(rest).collect()
    }

    fn operand(&self, site: &Site) -> Option<Operand> {
        (self.0 == Unit::Mma).then(|| Operand { width: site.node().width, stacked: false, factor: Factor::One })
    }

    fn tolerance(&self, site: &Site) -> f32 {
        products::tolerance(site)
    }
}
