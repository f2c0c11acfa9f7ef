//! Pools of GPU and pinned buffers.
