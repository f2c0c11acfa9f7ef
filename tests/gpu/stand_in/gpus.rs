//! The made-up GPUs, which these variables describe:
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `STAND_IN_GPUS` | A word for each GPU: its NUMA zone, `-1` for none, `prohibited`, `busy` (another process has it to itself) or `lost`. The default is `-1,-1`. |
//! | `CUDA_VISIBLE_DEVICES` | The numbers of those that the process sees, in its order |
//! | `STAND_IN_BROKEN` | A code that every function returns, as in the toolkit's stub library |

use std::env;
use std::sync::LazyLock;

use crate::codes::Code;

pub const GPU_BYTES: usize = 256 << 20;

pub struct Gpu {
    /// Its number on the machine.
    pub number: u8,
    pub word: String,
}

/// The GPUs that this process sees, by ordinal.
pub static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let all = env::var("STAND_IN_GPUS").unwrap_or_else(|_| "-1,-1".to_owned());
    let words = Vec::from_iter(all.split(','));
    let gpu =
        |number: usize| Some(Gpu { number: number as u8, word: (*words.get(number)?).to_owned() });
    match env::var("CUDA_VISIBLE_DEVICES") {
        // The list ends before its first invalid entry.
        Ok(list) => list.split(',').map_while(|number| gpu(number.parse().ok()?)).collect(),
        Err(_) => (0..).map_while(gpu).collect(),
    }
});

pub static BROKEN: LazyLock<Option<Code>> =
    LazyLock::new(|| env::var("STAND_IN_BROKEN").ok().map(|code| code.parse().unwrap()));
