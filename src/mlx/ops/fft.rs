//! Fourier transforms. Outside this file a complex number is a last axis of size two.

use anyhow::{Result, ensure};

use crate::ir::DType;
use crate::ir::shape::{self, Span};
use crate::mlx::Array;
use crate::mlx::array::raw::{ABSENT, narrow};
use crate::mlx::backend::quirks;
use crate::mlx::backend::stream;
use crate::sys::mlx::*;

const METAL_LONGEST: i64 = 1 << 24;

/// Metal gives each group of threads as many rows as fit in this many elements.
const METAL_GROUP_ELEMENTS: i64 = 256;

/// An MLX array that may be complex, which an [`Array`] cannot.
struct Complex(mlx_array);

impl Drop for Complex {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and may be null.
        unsafe { mlx_array_free(self.0) };
    }
}

impl Array {
    /// Transforms `[..., samples, 1 or 2]`, cut or padded to `length`, in float32. If `one_sided`, the
    /// spectrum has only its first half, and an inverse transform gives a real signal.
    pub fn fourier(&self, length: i64, inverse: bool, one_sided: bool) -> Result<Self> {
        let parts = self.dim(-1)?;
        ensure!(self.rank() >= 2 && matches!(parts, 1 | 2), "{self} is neither real nor complex");
        ensure!(length > 0, "a transform's length must be positive, not {length}");
        // Metal pads other lengths to a power of two at least twice as long.
        let most = if length.count_ones() == 1 { METAL_LONGEST } else { METAL_LONGEST / 2 };
        ensure!(
            length <= most || !quirks::FFT_LENGTH_LIMIT.is_present(),
            "a transform of length {length} is past Metal's limit of {most}"
        );
        let n = narrow(length)?;
        let half = length / 2 + 1;
        let (reads, writes, function): (_, _, unsafe extern "C" fn(_, _, _, _, _, _) -> _) =
            match (inverse, one_sided) {
                (false, true) if parts == 1 => ([length, 1], [half, 2], mlx_fft_rfft),
                (false, true) => {
                    return self.fourier(length, false, false)?.slice_axis(-2, Span::new(0, half));
                }
                (false, false) => ([length, parts], [length, 2], mlx_fft_fft),
                (true, true) => ([half, 2], [length, 1], mlx_fft_irfft),
                (true, false) => ([length, parts], [length, 2], mlx_fft_ifft),
            };
        let outer = &self.shape()[..self.rank() - 2];
        let rows = shape::element_count(outer)? as i64;
        let dims = [outer, &writes].concat();
        if self.size() == 0 {
            return Self::full(&dims, DType::F32, 0);
        }
        let signal = self.cast(DType::F32)?.crop(-2, 0, reads[0])?;
        if length == 1 {
            return signal.crop(-1, 0, writes[1]);
        }
        let mut signal = signal.crop(-1, 0, reads[1])?.reshape(&[rows, -1])?;
        let missing_rows = (-rows).rem_euclid((METAL_GROUP_ELEMENTS / length).max(1));
        if quirks::PARTIAL_FFT_GROUP.needs_detour(!one_sided && missing_rows > 0) {
            signal = signal.pad(&[(0, missing_rows), (0, 0)], 0)?;
        }
        let signal = signal.with_aligned_loads()?.contiguous()?;
        let mut source = Complex(ABSENT);
        let mut result = Complex(ABSENT);
        let stream = stream::current()?;
        let element = if reads[1] == 2 { MLX_COMPLEX64 } else { MLX_FLOAT32 };
        call!(mlx_view(&mut source.0, signal.raw(), element, stream))?;
        call!(function(&mut result.0, source.0, n, 1, MLX_FFT_NORM_BACKWARD, stream))?;
        kernel!(mlx_view(result.0, MLX_FLOAT32))?.slice_axis(0, Span::new(0, rows))?.reshape(&dims)
    }
}
