//! The service thread's part in nonblocking collectives: it runs them for its rank's workers.
//!
//! It polls them in each round of its progress loop, as a worker does its one collective. They need no
//! wakers, since a message or room on a lane rings the thread's doorbell.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Waker};

use crossbeam_queue::SegQueue;

use super::channel::{Address, Channel, Endpoint, Key};
use super::operation::Operation;
use super::team::Team;
use crate::error::Result;
use crate::metrics::Awaited;
use crate::platform::random::HashMap;
use crate::protocol::packet::split_trailer;
use crate::worker::Worker;

/// The most collectives of one worker and team that run at once. That bounds their memory. The oldest
/// is always among them, on every member.
const MAX_RUNNING: usize = 16;

type BoxedFuture<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// A collective that a worker has started.
pub(super) struct Request {
    pub key: Key,
    pub team: Team,
    pub operation: Operation,
    /// Runs the collective, and hands its result to the worker.
    pub run: Box<dyn for<'a> FnOnce(Channel<'a>) -> BoxedFuture<'a> + Send>,
}

/// The rank extension in which workers leave their requests.
#[derive(Default)]
struct Requests(SegQueue<Request>);

/// Hands a collective to the service thread of `w`'s rank.
pub(super) fn submit(w: &Worker, request: Request) {
    w.shared().extensions.get_or_default::<Requests>().0.push(request);
    w.shared().local.doorbell(w.workers()).ring();
}

/// The unfinished collectives of one worker and team, oldest first.
type Queue<'a> = VecDeque<(Rc<Endpoint>, BoxedFuture<'a>)>;

struct Collectives<'a> {
    w: &'a Worker,
    requests: &'a SegQueue<Request>,
    /// Those of the unfinished collectives, and of any that only other members have started so far.
    endpoints: HashMap<Key, Rc<Endpoint>>,
    /// By worker and team.
    queues: BTreeMap<(usize, u64), Queue<'a>>,
}

/// Runs calls and nonblocking collectives until `stop` returns true.
pub(crate) fn serve_nonblocking(w: &Worker, stop: impl Fn() -> bool) -> Result<()> {
    let Requests(requests) = w.shared().extensions.get_or_default();
    let (endpoints, queues) = Default::default();
    let mut collectives = Collectives { w, requests, endpoints, queues };
    while !stop() {
        w.wait(Awaited::Calls, || collectives.advance() || stop())?;
    }
    Ok(())
}

impl Collectives<'_> {
    /// Returns true if a collective may be able to go on without another message.
    fn advance(&mut self) -> bool {
        while let Some(request) = self.requests.pop() {
            self.add(request);
        }
        while let Some((_, mut message)) = self.w.mailbox().borrow_mut().pop() {
            let (Address { to, from }, rest) = split_trailer(&message).expect("it has an address");
            message.truncate(rest.len());
            let endpoint = self.endpoint(to);
            endpoint.mailbox.borrow_mut().deliver(from, message);
            endpoint.is_due.set(true);
        }
        !self.queues.is_empty() && self.poll()
    }

    fn endpoint(&mut self, key: Key) -> &Rc<Endpoint> {
        self.endpoints.entry(key).or_insert_with(|| {
            let (mailbox, has_moved) = Default::default();
            Rc::new(Endpoint { key, mailbox, is_due: true.into(), has_moved })
        })
    }

    fn add(&mut self, Request { key, team, operation, run }: Request) {
        let (w, endpoint) = (self.w, self.endpoint(key).clone());
        let own = endpoint.clone();
        let future =
            async move { run(Channel { w, team: &team, operation, endpoint: Some(&own) }).await };
        let queue = self.queues.entry((key.worker, key.team)).or_default();
        queue.push_back((endpoint, Box::pin(future)));
    }

    /// Polls the collectives that are due. Returns true if any has moved pieces, or has ended.
    fn poll(&mut self) -> bool {
        let (has_failed, mut has_moved) = (self.w.is_mailbox_closed(), false);
        let context = &mut task::Context::from_waker(Waker::noop());
        self.queues.retain(|_, queue| {
            let mut nth = 0;
            while let Some((endpoint, future)) = queue.get_mut(nth).filter(|_| nth < MAX_RUNNING) {
                let is_due = endpoint.is_due.take() || has_failed;
                if is_due && future.as_mut().poll(context).is_ready() {
                    self.endpoints.remove(&endpoint.key);
                    queue.remove(nth);
                    has_moved = true;
                } else {
                    has_moved |= endpoint.has_moved.take();
                    nth += 1;
                }
            }
            !queue.is_empty()
        });
        has_moved
    }
}
