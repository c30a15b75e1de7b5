//! One array for equal weights, whichever sessions load them.
//!
//! They are compared by their bytes, so a file that has changed is never mistaken for the old one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::slice;

use anyhow::Result;

use crate::ir::{DType, Shape};
use crate::mlx::array::WeakArray;
use crate::mlx::runtime::state;
use crate::mlx::{Array, Device};

/// Smaller weights are not worth an entry.
const LEAST_SHARED_BYTES: usize = 4 << 10;

/// Only this many runs of bytes are hashed, so that a weight which nobody shares costs next to nothing.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 32;

type Key = (Device, DType, Shape, u64);

thread_local! {
    static LOADED: RefCell<HashMap<Key, Vec<WeakArray>>> = RefCell::default();
}

fn sampled_hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for part in bytes.chunks_exact(bytes.len() / SAMPLES) {
        hasher.write(&part[..SAMPLE_BYTES]);
    }
    hasher.finish()
}

impl Array {
    fn with_bytes<R>(&self, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(match self.memory()? {
            // SAFETY: cells have the layout of bytes, and nothing writes a weight.
            Some(memory) => read(unsafe { slice::from_raw_parts(memory.as_ptr().cast(), memory.len()) }),
            None => read(self.to_tensor()?.bytes()),
        })
    }

    /// A live weight that equals this evaluated, row-major one, or else this one, for others to find.
    pub fn shared(self) -> Result<Self> {
        if self.nbytes() < LEAST_SHARED_BYTES {
            return Ok(self);
        }
        let key = (state::device(), self.dtype(), self.shape().into(), self.with_bytes(sampled_hash)?);
        LOADED.with_borrow_mut(|loaded| {
            if loaded.len() == loaded.capacity() {
                loaded.retain(|_, alike| alike.iter().any(|weight| weight.upgrade().is_some()));
            }
            let alike = loaded.entry(key).or_default();
            alike.retain(|weight| weight.upgrade().is_some());
            for other in alike.iter().filter_map(WeakArray::upgrade) {
                if self.with_bytes(|ours| other.with_bytes(|theirs| ours == theirs))?? {
                    return Ok(other);
                }
            }
            alike.push(self.downgrade());
            Ok(self)
        })
    }
}
