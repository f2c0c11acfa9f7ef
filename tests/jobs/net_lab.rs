//! `launch/net-lab` itself: its hosts, its rate limit and its errors.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use tempfile::TempDir;

use crate::common::suite::job;
use crate::common::{in_net_lab, is_skipped, skip, text_of, time_limited};

const NET_LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/launch/net-lab");

fn net_lab(arguments: &str) -> Command {
    let mut command = time_limited(60, NET_LAB);
    command.args(arguments.split_whitespace());
    command
}

#[track_caller]
fn assert_ends(output: &Output, status: i32, words: &[&str]) {
    let text = text_of(output);
    assert_eq!(output.status.code(), Some(status), "{text}");
    assert!(words.iter().all(|word| text.contains(word)), "{text}\nlacks one of {words:?}");
}

/// Two hosts send to a third at once, and then it sends to both. Each time its link is the only one
/// that carries all the bytes, so a limit in only one direction would halve one of the two times.
#[test]
fn the_rate_limits_a_link_in_both_directions() {
    const BYTES: usize = 2_500_000;
    // Twice `BYTES` take 400 ms, less what the bucket holds.
    const AT_LEAST: Duration = Duration::from_millis(380);
    in_net_lab("--nodes 3 --rate 100mbit", || {
        job(3, 1).main(|| {
            let universe = rankwire::mpi::initialize().ok_or("MPI is in use")?;
            let (world, mut bytes) = (universe.world(), vec![0u8; 2 * BYTES]);
            let start = Instant::now();
            if world.rank() == 0 {
                let others = [1, 2].map(|rank| world.process_at_rank(rank));
                world.barrier();
                rankwire::mpi::request::scope(|scope| {
                    let parts = others.iter().zip(bytes.chunks_mut(BYTES));
                    let receives =
                        parts.map(|(from, part)| from.immediate_receive_into(scope, part));
                    Vec::from_iter(receives).into_iter().for_each(|one| one.wait_without_status());
                });
                let (inward, start) = (start.elapsed(), Instant::now());
                rankwire::mpi::request::scope(|scope| {
                    let sends = others.iter().map(|to| to.immediate_send(scope, &bytes[..BYTES]));
                    Vec::from_iter(sends).into_iter().for_each(|one| one.wait_without_status());
                });
                world.barrier();
                let outward = start.elapsed();
                assert!(inward.min(outward) >= AT_LEAST, "{inward:?} in, {outward:?} out");
            } else {
                world.barrier();
                world.process_at_rank(0).send(&bytes[..BYTES]);
                world.process_at_rank(0).receive_into(&mut bytes[..BYTES]);
                world.barrier();
            }
            Ok(())
        });
    });
}

#[test]
fn it_runs_without_root_and_returns_the_commands_status() {
    // Another user may be unable to read the checkout.
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    fs::write(folder.path().join("net-lab"), fs::read(NET_LAB).unwrap()).unwrap();
    let as_user = |arguments: &[&str]| {
        let mut command = time_limited(60, "setpriv");
        if rustix::process::geteuid().is_root() {
            command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        }
        let command = command.args(arguments).current_dir(&folder).env("HOME", folder.path());
        command.env_remove("TMPDIR").output().unwrap()
    };
    let job = "mpirun -n 2 hostname && exit 7";
    let output = as_user(&["bash", "net-lab", "--rate", "1.5Gbit", "--", "sh", "-c", job]);
    if as_user(&["unshare", "--map-root-user", "--net", "--mount", "true"]).status.success() {
        if !is_skipped(&output, "A LAB WITHOUT ROOT WAS NOT TESTED") {
            assert_ends(&output, 7, &["node0", "node1"]);
        }
    } else {
        assert_ends(&output, 125, &["needs root or user namespaces", "sudo"]);
        skip("A LAB WITHOUT ROOT WAS NOT TESTED, because this system forbids user namespaces");
    }
}

#[test]
fn bad_options_are_refused() {
    for (arguments, words) in [
        ("", "no command given"),
        ("--fast -- true", "unknown option --fast"),
        ("--nodes -- true", "--nodes needs a value"),
        ("--nodes 251 -- true", "from 1 to 250, not '251'"),
        ("--rate 100 -- true", "such as 500mbit"),
        ("--rate 0gbit -- true", "from 100kbit to 100gbit"),
    ] {
        assert_ends(&net_lab(arguments).output().unwrap(), 2, &[words]);
    }
}

/// A script stands in for each tool, and fails as the tool does on such a system.
#[test]
fn what_the_system_lacks_is_named_with_a_cure() {
    if is_skipped(&net_lab("--rate 1gbit true").output().unwrap(), "ITS ERRORS WERE NOT TESTED") {
        return;
    }
    for (tool, argument, cure) in [
        ("unshare", "--net", "needs root or user namespaces"),
        ("ip", "bridge", "modprobe bridge"),
        ("ip", "veth", "modprobe veth"),
        ("tc", "tbf", "modprobe sch_tbf"),
    ] {
        let folder = TempDir::new().unwrap();
        let script = format!(
            "#!/bin/sh\ncase \"$*\" in *{argument}*) echo unsupported >&2; exit 2;; esac\n\
             PATH=${{PATH#*:}} exec {tool} \"$@\"\n"
        );
        fs::write(folder.path().join(tool), script).unwrap();
        fs::set_permissions(folder.path().join(tool), Permissions::from_mode(0o755)).unwrap();
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let output = net_lab("--rate 1gbit true").env("PATH", path).output().unwrap();
        assert_ends(&output, 125, &["failed: unsupported", cure]);
    }
}
