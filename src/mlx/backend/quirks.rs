//! Every fault and limit of a back end that the provider steers around, in one table.
//!
//! All are those of MLX 0.32.2, and each is worth rechecking when MLX is upgraded. Paths are under
//! `mlx/backend` in MLX's source. `tests/backend/test_gpu_detours.py` asserts each detour by its name.

use serde_json::json;

use super::device::{Backend, Device, library_backend};
use crate::ir::DType;
use crate::mlx::runtime::{events, state};

/// The graph is built for Metal, or for its imitation.
const METAL: u8 = 1 << 0;
/// The graph is built for CUDA, or for its imitation.
const CUDA: u8 = 1 << 1;
/// The graph is built for the CPU itself.
const CPU: u8 = 1 << 2;
/// MLX's CPU kernels evaluate the graph, whatever it was built for.
const CPU_KERNELS: u8 = 1 << 3;
/// The buffers come from Metal's allocator, as they do on a Mac even for the CPU.
const METAL_BUFFERS: u8 = 1 << 4;

const GPUS: u8 = METAL | CUDA;
const LINUX_CPU: u8 = if cfg!(target_os = "linux") { CPU } else { 0 };

pub struct Quirk {
    name: &'static str,
    affected: u8,
}

fn traits(device: Device) -> u8 {
    let mut traits = match device.builds_for() {
        Backend::Metal => METAL,
        Backend::Cuda => CUDA,
        Backend::Cpu => CPU,
    };
    if device != Device::Gpu {
        traits |= CPU_KERNELS;
    }
    if library_backend() == Backend::Metal {
        traits |= METAL_BUFFERS;
    }
    traits
}

impl Quirk {
    pub fn affects(&self, device: Device) -> bool {
        self.affected & traits(device) != 0
    }

    /// Whether the device that the graph is being built for has this quirk.
    pub fn is_present(&self) -> bool {
        self.affects(state::device())
    }

    /// Whether operands that are `exposed` to this quirk must go another way. The trace records it if so.
    pub fn needs_detour(&self, exposed: bool) -> bool {
        let is_needed = exposed && self.is_present();
        if is_needed {
            self.note_detour();
        }
        is_needed
    }

    pub fn note_detour(&self) {
        events::instant("detour", || json!({ "quirk": self.name.to_lowercase() }));
    }
}

impl Device {
    /// Whether its products are our own CPU kernels, which read weights in panels and multiply integers.
    pub fn packs_weights(self) -> bool {
        SCALAR_KERNELS.affects(self)
    }

    pub fn supports(self, dtype: DType) -> bool {
        dtype != DType::F64 || !NO_FLOAT64.affects(self)
    }
}

macro_rules! quirks {
    ($($(#[$comment:meta])* $name:ident: $affected:expr;)*) => {
        $($(#[$comment])* pub const $name: Quirk = Quirk { name: stringify!($name), affected: $affected };)*
    };
}

// Faults of the GPUs' kernels. Each has a detour.
quirks! {
    /// Scatters, matrix-vector products and norms take strides as unsigned, so a reversed view sends
    /// them out of range (`metal/kernels/indexing/scatter.h`, `gemv.h`). A reversed slice is copied.
    UNSIGNED_STRIDES: GPUS;
    /// A last, partial group of short complex transforms writes past its result
    /// (`metal/kernels/fft/readwrite.h`). The rows are padded to whole groups.
    PARTIAL_FFT_GROUP: METAL;
    /// Rope steps through a vector of one offset, and on past its end (`metal/rope.cpp`,
    /// `cuda/rope.cu`). The offset becomes a scalar.
    ROPE_OFFSET_OVERRUN: GPUS;
    /// Rope gives its result the operand's strides, even a broadcast's (`cuda/rope.cu`). The operand is
    /// made dense.
    ROPE_KEEPS_STRIDES: CUDA;
    /// A scan of a middle axis launches too many blocks, which write past the result (`metal/scan.cpp`,
    /// `cuda/scan.cu`). The axis moves last.
    MIDDLE_AXIS_SCAN: GPUS;
    /// A fused kernel's constants are printed into its source and its name (`common/compiled.cpp`).
    /// They become arguments, except single digits.
    PRINTED_CONSTANTS: GPUS;
    /// A fused kernel can take more than the 31 buffers that Metal binds (`metal/compiled.cpp`). Long
    /// chains are cut.
    FUSED_BUFFER_LIMIT: GPUS;
    /// Convolutions pad channels from a zero that is already freed (`metal/conv.cpp`). The provider
    /// pads them.
    FREED_CONV_PADDING: METAL;
    /// Convolutions with unit strides take the padding after an axis to be that before it
    /// (`metal/conv.cpp`). The provider pads the input.
    SYMMETRIC_CONV_PADDING: GPUS;
    /// cuDNN may use Winograd's method, which rounds, even for a depthwise convolution
    /// (`cuda/conv.cpp`). Integer convolutions become matrix products.
    INEXACT_DEPTHWISE_CONV: CUDA;
    /// On the newest chips, sorted experts lose a last half tile of columns, and rows past 32,767
    /// (`metal/kernels/quantized_nax.h`). The unsorted kernel takes those weights.
    SORTED_EXPERT_TILES: METAL;
    /// The kernel for sorted experts refuses more than 1,024 of them (`cuda/gemms`). The unsorted
    /// kernel takes more.
    SORTED_EXPERT_COUNT: CUDA;
    /// Sorts and gathered products put rows on an axis of the grid that CUDA limits to 65,535, and
    /// Metal's sorted experts count them in 16 bits (`cuda/sort.cu`). The rows go in batches.
    ROW_LIMIT: GPUS;
    /// The transposing copy does the same with its blocks of columns (`cuda/copy`). A join copies instead.
    TRANSPOSE_WIDTH_LIMIT: GPUS;
    /// Scatters take at most ten axes (`cuda/indexing.cpp`), which also keeps the index arrays as few
    /// as Metal can bind. The operands are flattened, on the CPU too.
    SCATTER_AXIS_LIMIT: GPUS | CPU;
    /// Narrow scatters, dot products and Fourier transforms load whole words, which a slice may
    /// misalign (`metal/kernels/atomic.h`). The slice is copied.
    ALIGNED_LOADS: GPUS;
    /// For a single column, `addmm` steps down the addend by the stride of its last axis
    /// (`metal/matmul.cpp`). The addition is separate, on the CPU too.
    ADDMM_COLUMN_STRIDE: GPUS | CPU;
    /// One query against a long half-precision cache has cuDNN take a window for the cache's first rows
    /// (`cuda/scaled_dot_product_attention.cpp`). The window is copied.
    ATTENTION_CACHE_WINDOW: CUDA;
    /// Attention multiplies its mask by log2(e), which overflows the lowest float to -inf, and turns a fully
    /// masked row into NaN (`metal/kernels/steel/attn`). Such masks are halved. Every back end does so,
    /// because the sink that gives a hidden row its zeros has to lie below them.
    MASK_OVERFLOW: GPUS | CPU;
    /// Fused attention turns a boolean mask into one that is added, which does not hide a NaN
    /// (`cuda/scaled_dot_product_attention.cpp`). Attention that replaces scores is spelled out.
    ADDED_BOOLEAN_MASK: CUDA;
    /// Quantized products lack the shared memory for float32 groups of 128 (`cuda/quantized/qmm`).
    /// The groups are halved.
    QUANTIZED_GROUP_LIMIT: CUDA;
}

// What the GPUs lack, and how their memory works.
quirks! {
    /// MLX refuses float64 on a GPU.
    NO_FLOAT64: GPUS;
    /// MLX refuses to scatter 64-bit types on a GPU.
    NO_WIDE_SCATTER: GPUS;
    /// Fourier transforms are at most 2^24 long (`metal/fft.cpp`).
    FFT_LENGTH_LIMIT: METAL;
    /// Metal wraps the caller's memory only in whole pages, and its kernels load vectors.
    WRAPS_WHOLE_PAGES: METAL | METAL_BUFFERS;
    /// Metal's allocator counts wrapped memory as its own, toward its limit too (`metal/allocator.cpp`).
    COUNTS_WRAPPED_MEMORY: METAL_BUFFERS;
    /// Metal wires every page that it wraps, so a key-value cache would cost its whole capacity in each
    /// step. One that is mostly unused has its rows in use copied instead.
    WIRES_WRAPPED_PAGES: METAL;
    /// The GPU has memory of its own. What the host fills is managed memory, which moves by page faults,
    /// and under WSL2 never does (`cuda/allocator.cpp`).
    SEPARATE_MEMORY: CUDA;
}

// Weaknesses of MLX's CPU back end.
quirks! {
    /// A processor does far less arithmetic in a millisecond than any GPU.
    SLOW_ARITHMETIC: CPU_KERNELS;
    /// Kernels count elements in 32 bits.
    NARROW_COUNTS: CPU_KERNELS;
    /// Kernels write through the null pointer of a failed allocation.
    UNCHECKED_ALLOCATION: CPU_KERNELS;
    /// Sums go in order and in the operand's type, so long or half-precision ones drift (`cpu/reduce.cpp`).
    SERIAL_SUMS: CPU_KERNELS;
    /// Norms, rope and attention are spelled out in plain operations.
    SPELLED_OUT_CALLS: CPU_KERNELS;
    /// Convolutions write past their result if more windows could start in the padding than there are in
    /// all (`cpu/conv.cpp`).
    CONV_PADDING_OVERRUN: CPU_KERNELS;
    /// Convolutions lay out every patch as float32.
    CONV_PATCHES: CPU_KERNELS;
    /// A replayed formula takes a new buffer for each step, since nothing fuses it.
    UNFUSED_REPLAY: CPU_KERNELS;
    /// Fusing would run a C++ compiler, so formulas gain nothing from a trace.
    NO_FUSION: CPU;
    /// Dilated convolutions, and grouped ones on two axes, are slower than a matrix product of patches.
    SLOW_CONV: CPU;
    /// Kernels take buffers that no caller sees, such as a split product's partial sums, and each is whole pages.
    HIDDEN_SCRATCH: GPUS;
    /// Linux's kernels are scalar and use one thread. Those in `cpu/linux` take their place.
    SCALAR_KERNELS: LINUX_CPU;
    /// Half-precision matrices multiply about 25 times slower than float32.
    SLOW_HALF_MATMUL: LINUX_CPU;
}
