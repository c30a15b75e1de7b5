//! The float32 matrix product behind MLX's matmuls and convolutions on Linux.
//!
//! MLX's wheel links the reference BLAS, which is about twenty times slower. The build renames its
//! import of `cblas_sgemm` to the function here, so no other library in the process is affected.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions, GemmUninitOptions};
use rten_tensor::Matrix;

const CBLAS_NO_TRANS: c_int = 111;

/// # Safety
///
/// `data` must hold a `rows` by `columns` matrix, neither zero, as `transpose` and `stride` say.
unsafe fn matrix<'a>(
    data: *const f32,
    rows: usize,
    columns: usize,
    transpose: c_int,
    stride: c_int,
) -> Matrix<'a, f32> {
    let strides = if transpose == CBLAS_NO_TRANS { [stride as usize, 1] } else { [1, stride as usize] };
    // SAFETY: this spans from the first element to the last.
    let elements =
        unsafe { slice::from_raw_parts(data, (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1) };
    Matrix::from_slice_with_strides([rows, columns], elements, strides).expect("the slice spans the matrix")
}

/// # Safety
///
/// As `cblas_sgemm`, for row-major matrices, which is all that MLX passes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_sgemm(
    _layout: c_int,
    transpose_a: c_int,
    transpose_b: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: f32,
    a: *const f32,
    lda: c_int,
    b: *const f32,
    ldb: c_int,
    beta: f32,
    c: *mut f32,
    ldc: c_int,
) {
    // `Array` computes empty products itself.
    if m <= 0 || n <= 0 || k <= 0 {
        return;
    }
    super::threads::join_pool();
    let [m, n, k, ldc] = [m, n, k, ldc].map(|size| size as usize);
    // SAFETY: the caller describes its three matrices truly, and the result overlaps neither operand.
    let (a, b, c) = unsafe {
        let c = slice::from_raw_parts_mut(c.cast::<MaybeUninit<f32>>(), (m - 1) * ldc + n);
        (matrix(a, m, k, transpose_a, lda), matrix(b, k, n, transpose_b, ldb), c)
    };
    let a = GemmInputA::Unpacked(a);
    let b = GemmInputB::Unpacked(b);
    let gemm = GemmExecutor::<f32>::new();
    let overwrite = |c: &mut [MaybeUninit<f32>]| {
        gemm.gemm_uninit(c, a, b, GemmUninitOptions { alpha, ..Default::default() })
            .expect("the sizes agree");
    };
    if ldc == n && beta == 0.0 {
        overwrite(c);
    } else if ldc == n {
        // SAFETY: with a nonzero `beta` the caller has initialized the result.
        let c = unsafe { slice::from_raw_parts_mut(c.as_mut_ptr().cast(), c.len()) };
        gemm.gemm(c, a, b, GemmOptions { alpha, beta, ..Default::default() }).expect("the sizes agree");
    } else {
        // A grouped convolution fills some columns of a wider result.
        let mut dense = vec![MaybeUninit::uninit(); m * n];
        overwrite(&mut dense);
        for (result, product) in
            c.chunks_mut(ldc).zip(dense.chunks(n)).flat_map(|(row, new)| row.iter_mut().zip(new))
        {
            // SAFETY: the product was just written, and the result is read only with a nonzero `beta`.
            result.write(unsafe {
                product.assume_init() + if beta == 0.0 { 0.0 } else { beta * result.assume_init() }
            });
        }
    }
}
