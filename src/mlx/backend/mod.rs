//! What differs between MLX's back ends. Code elsewhere asks about a quirk, never about a device.

pub(super) mod attention;
pub(super) mod cpu;
pub(super) mod cuda;
pub(super) mod device;
pub(super) mod imitation;
pub(super) mod metal;
pub(super) mod quirks;
pub(super) mod startup;
pub(super) mod stream;
