//! The order of the crate's layers.

/// The top-level modules, lowest first. Those in one entry do not know each other.
const LAYERS: &[&[&str]] = &[
    &["error", "log", "units"],
    &["config"],
    &["sys"],
    &["protocol"],
    &["platform", "pod_vec", "self_describing"],
    &["sync"],
    &["memory"],
    &["gpu"],
    &["transport", "metrics", "queue"],
    &["lane", "exec"],
    &["worker"],
    &["call"],
    &["rma"],
    &["multicast", "gpu_transfer"],
    &["collective"],
    &["containers", "watch"],
    &["checkpoint"],
    &["runtime"],
    &["testing", "internals"],
];

pub fn modules() -> impl Iterator<Item = &'static str> {
    LAYERS.iter().copied().flatten().copied()
}

/// A top-level module's layer, counted from the bottom. It is `None` if the module is not listed.
pub fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|modules| modules.contains(&module))
}

/// Whether `module` lies in the layer of `lowest`, in that of `highest`, or between them.
pub fn is_between(module: &str, lowest: &str, highest: &str) -> bool {
    (layer(lowest)..=layer(highest)).contains(&layer(module))
}
