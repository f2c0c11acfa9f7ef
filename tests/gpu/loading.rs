//! The queue's pinning, and the example that feeds a GPU from a queue.

use std::process::Command;

use rankwire::ErrorKind;
use rankwire::gpu::{DevicePool, PoolConfig, pinned_budget};
use rankwire::queue::{Queue, QueueConfig};

use crate::common::{assert_error, example, text_of, time_limited};
use crate::driver::{self, folder_with_driver, is_pinned, stand_in_library, with_gpu};

#[test]
fn a_queue_is_pinned_until_the_drop() {
    with_gpu(|gpu| {
        gpu.context().bind_to_thread()?;
        let queue = Queue::create(QueueConfig::new(100_000))?;
        let mut buffer = DevicePool::new(gpu, PoolConfig::new(100_000))?.take()?;
        let mut is_message_pinned = |byte: u8| -> rankwire::Result<bool> {
            queue.send(&[byte; 70_000])?;
            let message = queue.receive()?;
            buffer.upload(&message)?;
            assert!(buffer.download::<u8>()? == [byte; 70_000]);
            assert_eq!(is_pinned(&message[0]), is_pinned(&message[69_999]));
            Ok(is_pinned(&message[0]))
        };
        assert!(!is_message_pinned(0)?);
        let pinning = queue.pin(gpu)?;
        let pinned_bytes = pinned_budget().usage().allocated;
        assert_error(queue.pin(gpu), ErrorKind::Gpu, &["cannot pin", "ALREADY_REGISTERED"]);
        assert!(pinned_bytes >= 100_000 && pinned_budget().usage().allocated == pinned_bytes);
        for byte in 1..5 {
            assert!(is_message_pinned(byte)?);
        }
        drop(pinning);
        assert!(!is_message_pinned(5)? && pinned_budget().usage().allocated == 0);

        // The pages stay mapped for as long as they are pinned.
        let _outlives_the_queue = queue.pin(gpu)?;
        drop(queue);
        Ok(())
    });
}

fn alone() -> Command {
    time_limited(60, example("loader"))
}

#[track_caller]
fn expect(command: &mut Command, phrases: &[&str]) {
    let output = command.output().unwrap();
    let text = text_of(&output);
    assert!(
        output.status.success() && phrases.iter().all(|phrase| text.contains(phrase)),
        "{text}"
    );
}

#[track_caller]
fn expect_with_a_gpu(command: &mut Command, phrases: &[&str]) {
    let folder = folder_with_driver(&stand_in_library());
    expect(command.envs((!driver::is_real()).then(|| ("LD_LIBRARY_PATH", folder.path()))), phrases);
}

#[test]
fn the_loader_runs_with_and_without_a_gpu() {
    let _turn = driver::turn();
    expect_with_a_gpu(&mut alone(), &["32 batches of 1024 KiB arrived intact in GPU"]);
    // The variable is for a machine that has a driver.
    expect(
        alone().args(["--producers=3", "--batches=50", "--kib=3"]).env("CUDA_VISIBLE_DEVICES", ""),
        &[
            "using host memory, since there is no usable GPU",
            "50 batches of 3 KiB arrived intact in host memory",
        ],
    );
    expect(alone().arg("--help"), &["--producers"]);
}

#[test]
#[cfg(feature = "mpi")]
fn the_loader_reaches_another_rank() {
    let _turn = driver::turn();
    let job = || {
        let mut command = crate::common::mpirun();
        command.args(["-n", "2"]).arg(example("loader"));
        command
    };
    expect_with_a_gpu(&mut job(), &["arrived intact in GPU", "of rank 1"]);
    expect(job().env("CUDA_VISIBLE_DEVICES", ""), &["arrived intact in host memory of rank 1"]);
}
