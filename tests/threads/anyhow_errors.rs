//! `anyhow` in bodies and handlers.

use anyhow::{Context, bail, ensure};
use rankwire::{Config, ErrorKind, Worker, fallible};

use crate::common::suite::far;
use crate::common::{Outcome, assert_error, with_time_limit};

crate::cases![every_fallible_call_brings_the_chain_of_causes];

const CAUSES: [&str; 3] = ["setting up", "reading the port", "invalid digit found in string"];

fn set_up(text: &str) -> anyhow::Result<u8> {
    ensure!(!text.is_empty(), "no text");
    text.parse::<u8>().context(CAUSES[1]).context(CAUSES[0])
}

#[track_caller]
fn assert_has_causes(error: rankwire::Error, kind: ErrorKind) {
    assert_eq!(error.kind(), kind);
    let text = format!("{error:?}");
    assert!(text.ends_with(&CAUSES.join(": ")) && text.matches(CAUSES[0]).count() == 1, "{text}");
    let error = anyhow::Error::from(error);
    assert_eq!(Vec::from_iter(error.chain().skip(1).map(ToString::to_string)), CAUSES);
}

fn every_fallible_call_brings_the_chain_of_causes(w: &Worker) -> Outcome {
    let (to, state, client) = (far(w), w.state(1u8)?, w.client()?);
    let with_state =
        |_: &Worker, offset: &mut u8, text: String| anyhow::Ok(set_up(&text)? + *offset - 1);
    let ask = |text: &str| -> Outcome<[rankwire::Result<u8>; 5]> {
        let text = || text.to_owned();
        Ok([
            w.call_fallible(to, |_, text: String| set_up(&text), text()).wait(),
            state.call_fallible(w, to, with_state, text()).wait(),
            w.call_async(to, async |_, text: String| Ok(set_up(&text)?), text()).wait(),
            w.block_on(client.call_fallible(to, |_, text: String| set_up(&text), text()))?,
            w.block_on(state.call_fallible_from(&client, to, with_state, text()))?,
        ])
    };
    assert_eq!(ask("80")?.map(Result::unwrap), [80; 5]);
    ask("x")?
        .into_iter()
        .for_each(|reply| assert_has_causes(reply.unwrap_err(), ErrorKind::Handler));

    let bails = |w: &Worker, ()| -> anyhow::Result<()> { bail!("not on {}", w.id()) };
    assert_error(
        w.call_fallible(to, bails, ()).wait(),
        ErrorKind::Handler,
        &[&format!("not on {to}")],
    );
    let waits = |w: &Worker, ()| w.barrier();
    assert_error(w.call_fallible(to, waits, ()).wait(), ErrorKind::Usage, &["cannot wait"]);
    Ok(())
}

#[test]
fn a_body_returns_the_chain_of_causes() {
    with_time_limit(|| {
        let config = || Config::new().standalone();
        let body = |w: &Worker| set_up(&"x".repeat(w.size()));
        assert_has_causes(rankwire::run(config(), fallible(body)).unwrap_err(), ErrorKind::Failed);
        assert_has_causes(
            rankwire::run(config(), |w| Ok(body(w)?)).unwrap_err(),
            ErrorKind::Failed,
        );
        assert_eq!(rankwire::run(config(), fallible(|_| set_up("80")))?, [80]);
        Ok(())
    });
}
