//! Keeps a compiled graph's elementwise work within what MLX can fuse for a GPU.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use itertools::Itertools;

use crate::mlx::Array;
use crate::mlx::backend::quirks;
use crate::mlx::runtime::state;
use crate::sys::mlx::*;

/// Metal binds 31 buffers to a kernel, of which a fused one needs three for its shape and strides.
/// MLX's own limit lets it pass that, and it finds out only when it evaluates.
const MOST_FUSED_ARRAYS: usize = 28;

fn new_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The arrays that could be fused into a kernel with these operands, each once.
fn fused_with<'a>(operands: impl IntoIterator<Item = &'a Array>) -> impl Iterator<Item = u64> {
    operands.into_iter().flat_map(Array::fused_arrays).copied().unique()
}

impl Array {
    /// MLX prints a lone constant into the kernel's source. It keeps seven digits, compiles and keeps
    /// a library for each value, and names that by the constants run together, so that `x * 2 + 13`
    /// is taken for `x * 21 + 3`. Only single digits are safe from all three.
    fn would_be_misprinted(&self) -> Result<bool> {
        let mut is_constant = false;
        if self.size() == 1 {
            call!(_mlx_array_is_available(&mut is_constant, self.raw()))?;
        }
        let is_digit = |value: f64| (0..10).any(|digit| value.total_cmp(&digit.into()).is_eq());
        Ok(is_constant && !self.host_numbers().is_some_and(|mut all| all.all(|one| is_digit(one.to_f64()))))
    }

    /// This array and those that could be fused into its kernel, as operands or as results.
    fn fused_arrays(&self) -> &[u64] {
        self.lineage().fused_arrays.get_or_init(|| vec![new_number()])
    }

    /// Keeps later work out of this array's kernel. MLX cuts a chain that is too long wherever it happens to be,
    /// and a value with two readers then takes kernels of its own.
    pub fn ending_its_kernel(&self) -> Result<Self> {
        if !state::with(|state| state.is_compiling) || quirks::NO_FUSION.is_present() {
            return Ok(self.clone());
        }
        self.in_stored_order(Self::behind_a_view)
    }

    /// Calls `f`, an operation that MLX may fuse. An operand behind a view is an argument of the kernel.
    pub(in crate::mlx) fn fusable<const N: usize>(
        operands: [&Self; N],
        f: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        if !state::with(|state| state.is_compiling) || quirks::NO_FUSION.is_present() {
            return f(operands);
        }
        let operands = Self::fit_for_fusion(&operands)?;
        let result = f(std::array::from_fn(|index| &operands[index]))?;
        result.note_fusion_of(&operands);
        Ok(result)
    }

    fn fit_for_fusion(operands: &[&Self]) -> Result<Vec<Self>> {
        let is_full = fused_with(operands.iter().copied()).count() >= MOST_FUSED_ARRAYS;
        let prepare = |operand: &&Self| {
            if quirks::FUSED_BUFFER_LIMIT.needs_detour(is_full && operand.fused_arrays().len() > 1)
                || quirks::PRINTED_CONSTANTS.needs_detour(operand.would_be_misprinted()?)
            {
                return operand.behind_a_view();
            }
            Ok((*operand).clone())
        };
        operands.iter().map(prepare).collect()
    }

    fn note_fusion_of(&self, operands: &[Self]) {
        self.lineage().fused_arrays.get_or_init(|| fused_with(operands).chain([new_number()]).collect());
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::ir::DType;
    use crate::mlx::array::list::List;
    use crate::mlx::{Backend, CompiledGraph, Device, on_owner};

    /// Traces `body` with fusion on, as for a GPU, and gives `inspect` a replay on vectors of ones.
    fn fused<R: Send>(
        inputs: usize,
        body: impl Fn(&[Array]) -> Result<Array> + Send,
        inspect: impl FnOnce(&Array) -> Result<R> + Send,
    ) -> R {
        let run = move || {
            call!(mlx_set_compile_mode(MLX_COMPILE_MODE_ENABLED))?;
            let ones: Vec<_> = (0..inputs).map(|_| Array::table(2, |_| 1)?.cast(DType::F32)).try_collect()?;
            let graph = CompiledGraph::new(&ones, |inputs| Ok(vec![body(&inputs)?]))?;
            inspect(&graph.replay(&ones, 0, 0)?[0])
        };
        on_owner(Device::CpuAs(Backend::Metal), run).unwrap()
    }

    #[test]
    fn kernels_that_differ_in_their_constants_are_told_apart() {
        for (factor, term) in [(2.0, 13.0), (21.0, 3.0), (1.0, 1.0 + f32::EPSILON), (-0.0, -0.0f32)] {
            let got = fused(1, |x| x[0].mul(factor)?.add(term)?.sub(0), |y| Ok(y.read_back()?.floats()[0]));
            assert_eq!(got.to_bits(), f64::from(factor + term).to_bits(), "{factor} + {term}");
        }
    }

    #[test]
    fn no_fused_kernel_takes_more_arrays_than_metal_binds() {
        let sum_of_products = |x: &[Array]| {
            let terms = x.chunks(4).map(|x| x[0].mul(&x[1])?.mul(x[2].mul(&x[3])?));
            terms.reduce(|sum, term| sum?.add(term?)).unwrap()
        };
        let graph = fused(48, sum_of_products, |y| {
            let mut file = tempfile::tempfile()?;
            let mut text = String::new();
            let outputs = List::new([y])?;
            // SAFETY: the stream has a descriptor of its own, and both handles are freed once.
            unsafe {
                let stream = libc::fdopen(libc::dup(file.as_raw_fd()), c"w".as_ptr());
                let namer = mlx_node_namer_new();
                mlx_print_graph(stream.cast(), namer, outputs.0);
                mlx_node_namer_free(namer);
                libc::fclose(stream);
            }
            file.rewind()?;
            file.read_to_string(&mut text)?;
            Ok(text)
        });
        let kernels = graph.lines().filter(|line| line.starts_with("Compiled"));
        let most = kernels.map(|line| line.matches('[').count()).max().unwrap();
        assert!((8..=MOST_FUSED_ARRAYS).contains(&most), "{graph}");
    }
}
