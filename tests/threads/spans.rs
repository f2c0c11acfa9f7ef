//! The program's own spans on the timeline.

use rankwire::{Config, Worker};
use serde_json::{Value, json};
use tracing::{Level, info, info_span, trace_span};
use tracing_subscriber::prelude::*;

use crate::common::{Outcome, with_time_limit};

const AWKWARD: &str = "a \"quoted\" \\ text";

fn timeline_of(body: impl Fn(&Worker) -> Outcome + Sync) -> Outcome<Vec<Value>> {
    let file = tempfile::NamedTempFile::new()?;
    rankwire::run(Config::new().standalone().workers(2).timeline(file.path()), body)?;
    let mut timeline: Value = serde_json::from_reader(file)?;
    Ok(serde_json::from_value(timeline["traceEvents"].take())?)
}

fn traced(w: &Worker) -> Outcome {
    let phase =
        info_span!("phase", id = w.id(), note = AWKWARD, found = tracing::field::Empty).entered();
    w.call(1, |_, ()| trace_span!("lookup").in_scope(|| ()), ()).wait()?;
    w.offload(|| info_span!("computing").in_scope(|| ()))?;
    phase.record("found", 3);
    Ok(())
}

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    let mut found = Vec::from_iter(events.iter().filter(|event| event["name"] == name));
    found.sort_by_key(|event| event["tid"].as_u64());
    found
}

fn assert_has_spans(events: &[Value]) {
    let [bodies, phases, lookups, computings] =
        ["body", "phase", "lookup", "computing"].map(|name| named(events, name));
    assert_eq!([&bodies, &phases, &lookups, &computings].map(Vec::len), [2; 4]);
    let ends = |event: &Value| {
        let [start, lasted] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
        (start, start + lasted)
    };
    for (id, (body, phase)) in bodies.iter().zip(phases).enumerate() {
        assert_eq!((&phase["cat"], &phase["tid"]), (&json!("program"), &body["tid"]));
        assert_eq!(phase["args"], json!({ "id": id.to_string(), "note": AWKWARD, "found": "3" }));
        assert!(ends(body).0 <= ends(phase).0 && ends(phase).1 <= ends(body).1);
    }
    assert!(lookups.iter().all(|lookup| lookup["tid"] == bodies[1]["tid"]));
    for computing in computings {
        let heading =
            named(events, "thread_name").into_iter().find(|it| it["tid"] == computing["tid"]);
        assert_eq!(heading.unwrap()["args"]["name"], "rankwire-offload");
    }
}

/// It is one test, since a layer records for the process's latest timeline.
#[test]
fn spans_reach_the_timeline_with_no_subscriber_or_through_the_layer() {
    with_time_limit(|| {
        assert_has_spans(&timeline_of(traced)?);

        let log = tempfile::NamedTempFile::new()?;
        let to_log = tracing_subscriber::fmt().with_max_level(Level::TRACE).with_ansi(false);
        let logging = to_log.with_writer(log.reopen()?).set_default();
        rankwire::run(Config::new().standalone(), |w| {
            let (client, report) = (w.client()?, |w: &Worker, ()| info!("from {}", w.caller()));
            Ok(w.offload(|| client.call(0, report, ()).wait())??)
        })?;
        drop(logging);
        let log = std::fs::read_to_string(log)?;
        assert!(log.lines().any(|it| it.contains("caller=1 ") && it.ends_with("from 1")), "{log}");

        let with_layer =
            tracing_subscriber::registry().with(rankwire::timeline_layer()).set_default();
        assert_has_spans(&timeline_of(traced)?);
        drop(with_layer);

        let log = tempfile::NamedTempFile::new()?;
        let _without_layer = tracing_subscriber::fmt().with_writer(log.reopen()?).set_default();
        assert_eq!(named(&timeline_of(traced)?, "phase").len(), 0);
        assert!(std::fs::read_to_string(log)?.contains("add rankwire::timeline_layer()"));
        Ok(())
    });
}
