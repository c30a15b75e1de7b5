//! Shares out a product's tiles, so that its rows and a panel stay in the cache together.

use std::ops::Range;

use super::packing::Outputs;
use crate::mlx::backend::cpu::linux::formula::{Destination, Ending, Row, TILE_ROWS, TILE_WIDTH, TileRows};
use crate::mlx::backend::cpu::linux::threads::for_each_task;

/// Words of the left operand that one panel meets before the next.
const BLOCK_WORDS: usize = 1 << 18;
const MOST_BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// With fewer, one thread would often wait for another's last.
const LEAST_TASKS_A_THREAD: usize = 6;

/// Every register tile's rows divide this.
const ROW_UNIT: usize = 12;

pub struct Tile {
    pub rows: Range<usize>,
    /// The rows that meet this panel in one go, among which these are.
    pub block: Range<usize>,
    pub panel: usize,
    pub columns: Range<usize>,
    pub destination: Destination,
}

impl Tile {
    pub fn place_in_block(&self) -> usize {
        self.rows.start - self.block.start
    }
}

/// A result with `rows`, each of whose elements sums `depth` words.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub depth: usize,
    pub outputs: Outputs,
}

impl Tiling {
    fn block_rows(self) -> usize {
        let for_the_cache = self.rows.div_ceil((BLOCK_WORDS / self.depth).clamp(TILE_ROWS, MOST_BLOCK_ROWS));
        let for_the_threads =
            (LEAST_TASKS_A_THREAD * rayon::current_num_threads()).div_ceil(self.outputs.panels());
        let blocks = for_the_cache.max(for_the_threads.min(self.rows.div_ceil(TILE_ROWS)));
        self.rows.div_ceil(blocks).next_multiple_of(ROW_UNIT)
    }

    /// Has `multiply` write each tile's sums, after `read` has made its block ready for its group.
    pub fn run<S: Default>(
        self,
        ending: &Ending,
        read: impl Fn(&mut S, Range<usize>, usize) + Sync,
        multiply: impl Fn(&S, &Tile, &mut [Row]) + Sync,
    ) {
        let block_rows = self.block_rows();
        let panels = self.outputs.panels();
        let tasks = self.rows.div_ceil(block_rows) * panels;
        let cost = block_rows.min(self.rows).div_ceil(4) * (self.depth + 8) * TILE_WIDTH;
        let state = || (ending.writer(), S::default(), None);
        for_each_task(tasks, cost, state, |(writer, left, ready), task| {
            let first = task / panels * block_rows;
            let block = first..self.rows.min(first + block_rows);
            let panel = task % panels;
            let group = panel / self.outputs.panels_in_group();
            if ready.replace((first, group)) != Some((first, group)) {
                read(left, block.clone(), group);
            }
            for start in block.clone().step_by(TILE_ROWS) {
                let len = TILE_ROWS.min(block.end - start);
                let columns = self.outputs.in_panel(panel);
                let destination = ending.destination(start, &columns);
                let tile =
                    Tile { rows: start..start + len, block: block.clone(), panel, columns, destination };
                multiply(left, &tile, &mut writer.sums()[..len]);
                // SAFETY: each tile is in one task.
                unsafe { writer.finish(TileRows::Adjacent(tile.rows), tile.columns) };
            }
        });
    }
}
