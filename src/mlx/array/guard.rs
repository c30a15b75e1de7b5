//! Checks on sizes and on element values that MLX would otherwise crash on.

use std::cell::RefCell;
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::ir::{Number, shape};
use crate::mlx::backend::quirks;
use crate::mlx::runtime::eval;
use crate::mlx::{Array, Reduction};

/// A failure that shows only once the graph is evaluated. The graph itself stays harmless.
pub struct Check {
    /// A boolean scalar.
    pub failed: Array,
    pub message: String,
}

impl Check {
    /// Call it once `failed` has been evaluated.
    pub fn verdict(&self) -> Result<()> {
        if self.failed.to_tensor()?.bytes() == [0] {
            return Ok(());
        }
        // The flag means nothing if the device failed, which it may not have said yet.
        eval::synchronize()?;
        bail!("{}", self.message)
    }
}

thread_local! {
    static CHECKS: RefCell<Vec<Check>> = const { RefCell::new(Vec::new()) };
}

/// The checks raised since the last call. The caller evaluates them along with its results.
pub fn take_checks() -> Vec<Check> {
    CHECKS.take()
}

/// A broadcast takes no memory however large it is, but MLX's CPU kernels count elements in 32 bits,
/// and a GPU would work on it for hours.
pub(in crate::mlx) fn countable(dims: &[i64]) -> Result<()> {
    let bits = if quirks::NARROW_COUNTS.is_present() { 31 } else { 38 };
    ensure!(
        shape::element_count(dims)? < 1 << bits,
        "shape {dims:?} has too many elements: the limit is 2^{bits} - 1"
    );
    Ok(())
}

/// Refuses what a kernel would crash on failing to allocate. GPUs report their own failures.
pub(in crate::mlx) fn fits_in_memory(bytes: usize) -> Result<()> {
    if quirks::UNCHECKED_ALLOCATION.is_present() { fits_on_host(bytes) } else { Ok(()) }
}

pub(in crate::mlx) fn fits_on_host(bytes: usize) -> Result<()> {
    const LARGE: usize = 16 << 20;
    static MEMORY: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: `sysconf` only reads system settings.
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * libc::sysconf(libc::_SC_PAGESIZE) as usize }
    });
    // The process may also have a cap of its own. Asking for untouched address space costs little.
    let is_granted = || black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes + 4 * LARGE).is_ok();
    ensure!(
        bytes < LARGE || bytes <= *MEMORY && is_granted(),
        "a tensor of {bytes} bytes does not fit in this machine's memory"
    );
    Ok(())
}

impl Array {
    /// Fails the run with `message` if any element is true, without waiting for the device.
    pub fn fail_if_any(&self, message: impl Into<String>) -> Result<()> {
        let failed = self.reduce_all(Reduction::Max)?.contiguous()?;
        CHECKS.with_borrow_mut(|checks| checks.push(Check { failed, message: message.into() }));
        Ok(())
    }

    /// Whether the host can tell, without evaluating, that every integer element passes `test`.
    pub(in crate::mlx) fn is_known_to(&self, test: impl Fn(i128) -> bool) -> bool {
        let source = self.lineage().drawn_from.as_ref().unwrap_or(self);
        source.host_numbers().is_some_and(|mut numbers| numbers.all(|number| test(number.to_int())))
    }

    /// Bounds on the integer elements, if the host can tell without evaluating.
    fn known_extremes(&self) -> Option<(i128, i128)> {
        let source = self.lineage().drawn_from.as_ref().unwrap_or(self);
        *source
            .lineage()
            .extremes
            .get_or_init(|| source.host_numbers()?.map(Number::to_int).minmax().into_option())
    }

    /// Integers that are safe to use as `what`: any outside `range` fails the run.
    pub fn within(&self, range: RangeInclusive<i64>, what: &str) -> Result<Self> {
        let (low, high) = (i128::from(*range.start()), i128::from(*range.end()));
        let allowed = |value| (low..=high).contains(&value);
        if self.size() == 0
            || self.known_extremes().is_some_and(|(least, most)| allowed(least) && allowed(most))
        {
            return Ok(self.clone());
        }
        let mut known = self.host_numbers().into_iter().flatten().map(|number| number.to_int());
        if let Some(value) = known.find(|&value| !allowed(value)) {
            bail!("{what} {value} is outside [{low}, {high}]");
        }
        let message = format!("an {what} is outside [{low}, {high}]");
        let (least, most) = self.dtype().extremes();
        let (low, high) = (low.max(least.to_int()), high.min(most.to_int()));
        ensure!(low <= high, message);
        let clamped = self.maximum(low as i64)?.minimum(high as i64)?;
        clamped.not_equal(self)?.fail_if_any(message)?;
        Ok(clamped)
    }
}
