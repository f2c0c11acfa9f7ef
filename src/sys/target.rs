//! The check that the crate is built for a supported target.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("rankwire runs on Linux, on x86-64 and AArch64");
