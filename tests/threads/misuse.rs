//! Wrong uses of a client. Each is an error or a panic, and never a hang.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use rankwire::{Client, Config, ErrorKind, Worker};
use serde::{Deserialize, Serialize, Serializer};

use crate::common::{Outcome, assert_error, with_time_limit};

fn run(body: fn(&Worker) -> Outcome) {
    with_time_limit(move || Ok(rankwire::run(Config::new().standalone(), body).map(drop)?));
}

#[test]
fn a_worker_cannot_block_on_a_client_or_offload_in_a_handler() {
    run(|w| {
        let client = w.client()?;
        assert_error(
            client.call(0, |_, ()| (), ()).wait(),
            ErrorKind::Usage,
            &["Worker::block_on"],
        );
        assert_eq!(w.block_on(client.call(0, |_, ()| 7, ()))??, 7);
        let in_handler = |w: &Worker, ()| {
            assert_error(w.client(), ErrorKind::Usage, &["only a body"]);
            assert_error(w.offload(|| ()), ErrorKind::Usage, &["cannot wait inside a handler"]);
        };
        Ok(w.call(0, in_handler, ()).wait()?)
    });
}

#[test]
fn a_bad_argument_leaves_the_client_usable() {
    static CLIENT: OnceLock<Client> = OnceLock::new();

    /// A value whose `Serialize` panics, or makes a call.
    #[derive(Deserialize)]
    struct Meddling(bool);
    impl Serialize for Meddling {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            assert!(!self.0, "as planned");
            Err(serde::ser::Error::custom(
                CLIENT.get().unwrap().send(0, |_, ()| (), ()).unwrap_err(),
            ))
        }
    }

    run(|w| {
        let client = w.client()?;
        let client = CLIENT.get_or_init(|| client);
        w.offload(|| {
            let (words, ignore) =
                (["Meddling", "cannot use a Client"], |_: &Worker, _: Meddling| ());
            assert_error(client.send(0, ignore, Meddling(false)), ErrorKind::Codec, &words);
            assert_error(client.call(0, ignore, Meddling(false)).wait(), ErrorKind::Codec, &words);
            assert!(
                catch_unwind(AssertUnwindSafe(|| client.call(0, ignore, Meddling(true)))).is_err()
            );
            let panicked = client.call(0, |_, ()| -> u8 { panic!("as planned") }, ()).wait();
            assert_error(panicked, ErrorKind::Handler, &["as planned"]);
            assert_eq!(client.call(0, |_, ()| 7, ()).wait()?, 7);
            Ok(())
        })?
    });
}

#[test]
fn no_id_reaches_the_worker_that_clients_share() {
    run(|w| {
        let (client, beyond) = (w.client()?, w.service_of(0) + 1);
        let attempts: [&dyn Fn(); 4] = [
            &|| w.send(beyond, |_, ()| (), ()),
            &|| drop(w.call(beyond, |_, ()| (), ())),
            &|| drop(client.send(beyond, |_, ()| (), ())),
            &|| drop(client.call(beyond, |_, ()| (), ())),
        ];
        for attempt in attempts {
            let panic = catch_unwind(AssertUnwindSafe(attempt)).unwrap_err();
            assert!(panic.downcast_ref::<String>().unwrap().contains("there is no worker 2"));
        }
        Ok(())
    });
}

#[test]
fn a_state_of_another_job_is_refused() {
    run(|w| {
        let other = std::thread::spawn(|| {
            rankwire::run(Config::new().standalone().workers(3), |w| Ok(w.state(0u8)?))
        });
        let (foreign, client) = (other.join().unwrap()?[0], w.client()?);
        assert_error(
            foreign.send_from(&client, 2, |_, _, ()| (), ()),
            ErrorKind::State,
            &["another job"],
        );
        let reply = foreign.call_from(&client, 2, |_, _, ()| (), ());
        assert_error(w.block_on(reply)?, ErrorKind::State, &["another job"]);
        Ok(())
    });
}
