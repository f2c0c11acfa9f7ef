//! A `libcuda.so` with nothing in it.
