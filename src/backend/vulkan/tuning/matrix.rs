//! The variants that can run a matrix product. All of them give the same bits.

use super::{BLOCK_ROWS, BUSY_WORKGROUPS, Candidates, Product, Tuning, even_teams};
use crate::backend::WeightShape;
use crate::backend::vulkan::features::Fragments;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::repack::{Layout, TILE};
use crate::weights::DType;

/// How `matmul_cooperative.comp` cuts up a product, under the names of its constants.
#[derive(Clone, Copy)]
struct Cut {
    rows: usize,
    outputs: usize,
    teams: usize,
    team_subgroups: usize,
    row_subgroups: usize,
    staged: usize,
    depth: usize,
}

impl Cut {
    /// As `fragments.glsl` declares them.
    fn shared_bytes(&self, layout: &Layout, fragments: Fragments) -> usize {
        let (parts, offsets) = (layout.scaled_parts(), usize::from(layout.has_offsets()));
        let stride = |halves: usize| (self.staged * halves * 16usize.div_ceil(fragments.k)) | 1;
        let code_bytes = 16 * (self.outputs * stride(parts + 1) + self.rows * stride(2));
        let sums =
            if self.teams > 1 { self.rows * self.outputs } else { self.team_subgroups * fragments.m * fragments.n };
        let factors = self.staged * (parts * (1 + offsets) * self.outputs + (1 + parts * offsets) * self.rows);
        self.teams * (code_bytes.max(4 * sums) + 4 * factors)
    }
}

/// A larger workgroup would leave each invocation too few registers.
fn most_invocations(Product { shape: WeightShape { dtype, .. }, gated, .. }: Product, width: usize) -> usize {
    let decodes_into_many = !dtype.is_integer() || matches!(dtype, DType::IQ4_NL | DType::IQ4_XS);
    if decodes_into_many && width > 4 {
        4096 / width
    } else if gated && width > 4 {
        512
    } else {
        usize::MAX
    }
}

impl Tuning {
    /// The likeliest to be fastest comes first.
    pub(super) fn product_candidates(&self, product: Product) -> Candidates {
        let Product { shape, rows, routed, .. } = product;
        if self.software {
            return Candidates::from_elem(self.software_product(product), 1);
        }
        let (mut lanes, width) =
            (Candidates::new(), if routed && rows > 1 { BLOCK_ROWS } else { rows.min(BLOCK_ROWS) });
        let outputs: &[usize] = match (width, if routed { usize::MAX } else { shape.rows / BUSY_WORKGROUPS }) {
            (..=4, ..16) => &[8, 16, 32],
            (..=4, ..32) => &[16, 32, 8],
            (..=4, _) => &[32, 16, 64],
            (_, ..32) => &[32, 64],
            (_, _) => &[64, 32],
        };
        let tried = if rows > BLOCK_ROWS { 1 } else { outputs.len() };
        lanes.extend(outputs[..tried].iter().map(|&outputs| self.in_teams(product, width, outputs, outputs)));
        lanes.extend(self.two_outputs_a_lane(product, width));
        if !routed && (8..=BLOCK_ROWS).contains(&rows) && shape.rows < 32 * BUSY_WORKGROUPS {
            // For enough workgroups, the rows go in parts, which find the weights cached. With fewer outputs instead,
            // a team would be less than a subgroup.
            let parts = if shape.rows < 16 * BUSY_WORKGROUPS { 4 } else { 2 };
            lanes.push(self.in_teams(product, width / parts, 32, 32));
        }

        let fragments = self.features.fragments.filter(|_| shape.dtype.is_integer() && rows >= 4);
        let blocks = fragments.map(|fragments| self.cooperative_blocks(product, fragments)).unwrap_or_default();
        let tiles = fragments.map(|fragments| self.cooperative_tiles(product, fragments)).unwrap_or_default();
        let tiled = self.tiled(product).into_iter().collect();
        // An expert gets only a few of the rows.
        let few_rows = if routed { rows < 8 * BLOCK_ROWS } else { rows <= 4 };
        let order = if few_rows { [lanes, blocks, tiles, tiled] } else { [tiles, blocks, tiled, lanes] };
        let mut candidates = Candidates::new();
        for variant in order.into_iter().flatten() {
            if !candidates.contains(&variant) {
                candidates.push(variant);
            }
        }
        candidates
    }

    /// Much of a row's cost on a software device is unpacking its inputs, which a lane does once for all its outputs.
    fn software_product(&self, product: Product) -> Variant {
        let Product { shape, rows, routed, .. } = product;
        // Eight outputs a lane take longer to compile than they would ever save on a small matrix.
        let is_large = shape.rows * shape.cols >= 1 << 20;
        let (width, lanes) = match rows {
            _ if routed => (if rows == 1 { 1 } else { BLOCK_ROWS }, TILE),
            _ if is_large && (rows == 1 || shape.dtype.is_integer()) => (rows.min(8), TILE / 8),
            1 => (1, TILE),
            ..=4 => (4, TILE / 2),
            _ => (8, TILE / 4),
        };
        self.whole_rows(product, width, lanes, width > 1 && !routed && shape.dtype.is_integer())
    }

    /// Fusing saves a barrier and a small kernel, but leaves fewer workgroups.
    pub(super) fn gated_candidates(&self, product: Product) -> Candidates {
        let apart = Kernel::SwiGlu.into();
        if self.software {
            return Candidates::from_elem(apart, 1);
        }
        let Product { shape, rows, .. } = product;
        let outputs = if rows > 4 { 64 } else { 32 };
        let mut lanes = Candidates::from_elem(self.in_teams(product, rows, outputs, outputs), 1);
        lanes.extend(self.two_outputs_a_lane(product, rows));
        let fragments = self.features.fragments.filter(|_| shape.dtype.is_integer() && rows >= 4);
        let blocks = fragments.map(|fragments| self.cooperative_blocks(product, fragments)).unwrap_or_default();
        let order = if rows <= 4 { [lanes, blocks] } else { [blocks, lanes] };
        order.into_iter().flatten().map(Variant::gated).chain([apart]).collect()
    }

    /// What is left of the shared memory beside a gated product's own arrays, as `gating.glsl` declares them.
    fn room_for_teams(&self, product: Product, width: usize, outputs: usize) -> usize {
        self.shared_memory - if product.gated { 5 * width * outputs.max(32) } else { 32 }
    }

    /// What all other variants are compared with.
    pub(super) fn plainest_product(&self, product: Product) -> Variant {
        self.whole_rows(product, 1, TILE, false)
    }

    /// Each of the `lanes` takes whole rows of weights.
    fn whole_rows(&self, product: Product, width: usize, lanes: usize, paired: bool) -> Variant {
        let own = [width, TILE, product.routed.into(), 1, 1, 0, lanes, paired.into()];
        Variant::matrix(self.lane_kernel(product), &product.layout(), &own)
    }

    fn lane_kernel(&self, product: Product) -> Kernel {
        if self.features.integer_dot && product.shape.dtype.is_integer() { Kernel::MatMulDot } else { Kernel::MatMul }
    }

    /// Teams of `lanes` take the segments of a row side by side.
    fn in_teams(&self, product: Product, width: usize, outputs: usize, lanes: usize) -> Variant {
        let (layout, invocations) = (product.layout(), self.invocations.min(most_invocations(product, width)));
        let room = self.room_for_teams(product, width, outputs).min(32 << 10);
        let teams = even_teams(layout.segments(), (invocations / outputs).min(room / (4 * width * outputs)));
        // The loads in flight share the registers with the rows' sums.
        let vectors = if width <= 2 { 8 } else { 4 };
        let ahead = layout.even_steps((vectors * lanes / outputs / layout.step_vectors()).max(1));
        let kernel = self.lane_kernel(product);
        let subgroup = self.subgroup_within(lanes).filter(|_| kernel == Kernel::MatMulDot);
        let own = [width, outputs, product.routed.into(), teams, ahead, subgroup.unwrap_or(0), lanes];
        Variant::matrix(kernel, &layout, &own)
    }

    /// A size of subgroup that divides a team. AMD's usual 64 would join two teams of 32, whose inputs differ.
    fn subgroup_within(&self, lanes: usize) -> Option<usize> {
        [self.usual_subgroup, self.features.subgroup?].into_iter().find(|&size| lanes.is_multiple_of(size))
    }

    /// This halves the loads of inputs, where a team is still whole subgroups.
    fn two_outputs_a_lane(&self, product: Product, width: usize) -> Option<Variant> {
        let may_pay = !product.routed && width >= 4 && (TILE / 2).is_multiple_of(self.usual_subgroup);
        may_pay.then(|| self.in_teams(product, width, TILE, TILE / 2))
    }

    fn tiled(&self, product: Product) -> Option<Variant> {
        let kernel = match self.lane_kernel(product) {
            Kernel::MatMulDot => Kernel::MatMulTiledDot,
            // Without packed products, integer weights are bound by arithmetic at 16 rows, and a tile would spill.
            _ if product.shape.dtype.is_integer() => return None,
            _ => Kernel::MatMulTiled,
        };
        // A tile of 64 rows stages 16 KiB, and the kernel declares a few bytes besides.
        let rows = if self.invocations >= 256 && self.shared_memory > 16 << 10 { 64 } else { 32 };
        let variant = Variant::matrix(kernel, &product.layout(), &[rows, TILE, 0, 4 * rows]);
        (!product.routed && product.rows >= rows).then_some(variant)
    }

    /// For a block of rows: each subgroup takes segments of its own.
    fn cooperative_blocks(&self, product: Product, fragments: Fragments) -> Candidates {
        let (layout, Fragments { subgroup, m, .. }) = (product.layout(), fragments);
        let many_outputs = product.routed || product.gated || product.shape.rows >= 32 * BUSY_WORKGROUPS;
        let (narrow, wide) = (m.max(subgroup / 2), subgroup);
        let outputs = if many_outputs { [wide, narrow] } else { [narrow, wide] };
        let tried = if product.gated || product.rows > 2 * BLOCK_ROWS { 1 } else { 2 };
        let cuts = outputs[..tried].iter().map(|&outputs| {
            // A lane stages two blocks at a time, and has 64 bytes of them in flight.
            let (rows, lanes_per_output) = (BLOCK_ROWS, subgroup.div_ceil(outputs));
            let staged = layout.even_steps(2 * lanes_per_output);
            let depth = (layout.even_steps(4 * lanes_per_output / layout.step_vectors()) / staged).max(1);
            let one = Cut { rows, outputs, teams: 1, team_subgroups: 1, row_subgroups: 1, staged, depth };
            // More invocations than this would leave each too few registers, on AMD's integrated GPUs first.
            let most = self.invocations.min(384) / subgroup;
            let most = most.min(self.room_for_teams(product, rows, outputs) / one.shared_bytes(&layout, fragments));
            Cut { teams: even_teams(layout.segments(), most), ..one }
        });
        cuts.filter_map(|cut| self.cooperative(product, fragments, cut)).collect()
    }

    /// For prefill: all subgroups share one tile.
    fn cooperative_tiles(&self, product: Product, fragments: Fragments) -> Candidates {
        let Fragments { m, n, .. } = fragments;
        // The fragments along the rows and the outputs, and the subgroups in all and along the rows.
        let shapes = [(4, 8, 8, 2), (8, 8, 8, 2), (4, 4, 4, 2), (2, 4, 4, 2)];
        let cuts = shapes.into_iter().map(|(across, down, team_subgroups, row_subgroups)| {
            let (rows, outputs) = (across * n, down * m);
            Cut { rows, outputs, teams: 1, team_subgroups, row_subgroups, staged: 2, depth: 1 }
        });
        cuts.filter(|cut| !product.routed && product.rows > BLOCK_ROWS && cut.rows <= product.rows)
            .filter_map(|cut| self.cooperative(product, fragments, cut))
            .collect()
    }

    fn cooperative(&self, product: Product, fragments: Fragments, cut: Cut) -> Option<Variant> {
        let (layout, Fragments { subgroup, m, n, k }) = (product.layout(), fragments);
        let Cut { rows, outputs, teams, team_subgroups, row_subgroups, staged, depth } = cut;
        let (team_lanes, span) = (team_subgroups * subgroup, staged * depth);
        let lanes_share_evenly = team_lanes.is_multiple_of(outputs) && (outputs * staged).is_multiple_of(team_lanes);
        let fits = teams * team_lanes <= self.invocations
            && cut.shared_bytes(&layout, fragments) <= self.room_for_teams(product, rows, outputs);
        let own = [rows, outputs, product.routed.into(), teams * team_lanes, teams, row_subgroups, staged, depth];
        let constants = [&own[..], &[subgroup, m, n, k]].concat();
        (lanes_share_evenly && fits && layout.even_steps(span) == span)
            .then(|| Variant::matrix(Kernel::MatMulCooperative, &layout, &constants))
    }
}
