//! Flow control on channels, in bytes.
//!
//! A bundle leaves its gateway only with credit from its target. So it always finds room in the
//! target's queue, and a target that reads nothing stops no other on its hop.
//!
//! Each channel has a small window, which the target returns by halves. A gateway whose window is
//! too small parks its bundles, and asks for exactly the credit that they need. The target grants that
//! from one pool for all its channels. A grant is used at once and comes back as its bundles run, so no
//! credit ever has to be taken away from an idle channel.
//!
//! What is parked is bounded in turn by *refusal*: past a threshold, the threads of the stripe are told
//! to keep their calls for that target, and its lanes count as full.

use std::collections::{BTreeMap, VecDeque};

use super::limits::Limits;
use super::record::{Header, Kind, Record};
use super::topology::Place;

/// The credit from which a target returns it at once. Less goes with the hop's next message.
const URGENT_CREDIT: usize = 32 << 10;

/// Where a hop's channels put what they decide.
pub(crate) trait Outlet {
    /// Sends a bundle or a request to its target.
    fn send(&mut self, record: Record<'_>);

    /// Notes that a bundle waits for credit, or no longer does.
    fn note_parked(&mut self, bundle: Record<'_>, is_parked: bool);

    /// Whether so much is parked that any target which lacks credit must be refused.
    fn is_crowded(&self) -> bool;

    /// Tells the threads of `stripe` whether they must keep their calls for `target`.
    fn set_refused(&mut self, stripe: u32, target: Place, is_refused: bool);
}

/// The bundles of one channel that wait for credit.
#[derive(Default)]
struct Parked {
    bundles: VecDeque<Vec<u8>>,
    /// The credit that they need.
    cost: usize,
    /// True from a request until its grant.
    has_asked: bool,
    is_refused: bool,
}

/// The sending ends of the channels of one hop.
pub(crate) struct HopCredit {
    limits: Limits,
    /// The credit of each channel, by its target's slot.
    balances: Box<[u32]>,
    parked: BTreeMap<u16, Parked>,
}

impl HopCredit {
    pub fn new(limits: Limits, slots: usize) -> Self {
        Self { limits, balances: vec![limits.window as u32; slots].into(), parked: BTreeMap::new() }
    }

    /// Sends a bundle, or parks it.
    pub fn offer(&mut self, bundle: Record<'_>, outlet: &mut impl Outlet) {
        let Header { slot, amount, .. } = bundle.header;
        let balance = &mut self.balances[usize::from(slot)];
        if amount <= *balance && self.parked.get(&slot).is_none_or(|parked| parked.cost == 0) {
            *balance -= amount;
            return outlet.send(bundle);
        }
        let parked = self.parked.entry(slot).or_default();
        parked.bundles.push_back(bundle.bytes.to_vec());
        parked.cost += amount as usize;
        outlet.note_parked(bundle, true);
        self.advance(bundle.header, outlet);
    }

    /// Takes a record of credit, and sends what it covers. Returns true if any bundle was parked.
    pub fn add(&mut self, credit: Header, outlet: &mut impl Outlet) -> bool {
        let balance = &mut self.balances[usize::from(credit.slot)];
        *balance = balance.saturating_add(credit.amount);
        let Some(parked) = self.parked.get_mut(&credit.slot) else { return false };
        parked.has_asked &= credit.kind != Kind::GRANT;
        let has_waited = parked.cost > 0;
        self.advance(credit, outlet);
        has_waited
    }

    /// Sends the parked bundles that the channel of `header` has credit for, and asks for the rest.
    fn advance(&mut self, header: Header, outlet: &mut impl Outlet) {
        let (balance, target) = (&mut self.balances[usize::from(header.slot)], header.target());
        let parked = self.parked.get_mut(&header.slot).expect("the callers found it");
        while let Some(bytes) =
            parked.bundles.pop_front_if(|bytes| cost(bytes) <= *balance as usize)
        {
            *balance -= cost(&bytes) as u32;
            parked.cost -= cost(&bytes);
            outlet.note_parked(whole(&bytes), false);
            outlet.send(whole(&bytes));
        }
        if let (false, Some(first)) = (parked.has_asked, parked.bundles.front()) {
            parked.has_asked = true;
            let sums = parked.bundles.iter().scan(0, |sum, bytes| {
                *sum += cost(bytes);
                Some(*sum)
            });
            let wanted = sums.take_while(|&sum| sum <= self.limits.lane).last();
            let request =
                Header::new(Kind::REQUEST, header.stripe, target, wanted.unwrap_or(cost(first)));
            outlet.send(Record { header: request, bytes: request.bytes() });
        }
        let threshold = if outlet.is_crowded() { 0 } else { self.limits.refusal() };
        let threshold = threshold >> u32::from(parked.is_refused);
        if parked.is_refused != (parked.cost > threshold) {
            parked.is_refused = !parked.is_refused;
            outlet.set_refused(header.stripe, target, parked.is_refused);
        }
        if parked.bundles.is_empty() && !parked.has_asked {
            self.parked.remove(&header.slot);
        }
    }
}

fn whole(mut bytes: &[u8]) -> Record<'_> {
    Record::next(&mut bytes).expect("a whole record was parked")
}

fn cost(bundle: &[u8]) -> usize {
    whole(bundle).header.amount as usize
}

/// What a target knows of one channel.
#[derive(Clone, Copy, Default)]
struct Channel {
    /// The credit of the bundles that have run, less the credit that has been sent. Below zero, the
    /// channel has that much of the pool.
    owed: i32,
    /// True while its request waits. It gets no other credit meanwhile, or it might have no use for the
    /// grant, which would then never come back.
    has_asked: bool,
}

/// The receiving ends of the channels into one thread.
pub(crate) struct TargetCredit {
    limits: Limits,
    /// The channels, by stripe.
    channels: Box<[Channel]>,
    /// What they have of the pool.
    granted: usize,
    /// The requests that wait for the pool, oldest first.
    requests: VecDeque<Header>,
}

impl TargetCredit {
    pub fn new(limits: Limits, stripes: usize) -> Self {
        let channels = vec![Channel::default(); stripes].into();
        Self { limits, channels, granted: 0, requests: VecDeque::new() }
    }

    /// Takes the header of a bundle that has run, or of a request, and passes `send` the credit that is
    /// then due on any channel.
    pub fn consume(&mut self, header: Header, mut send: impl FnMut(Header)) {
        let credit = |kind, header: Header, amount, is_urgent: bool| Header {
            is_urgent: is_urgent.into(),
            ..Header::new(kind, header.stripe, header.target(), amount)
        };
        if header.kind == Kind::REQUEST {
            self.channels[header.stripe as usize].has_asked = true;
            self.requests.push_back(header);
        } else {
            let half_window = self.limits.window as i32 / 2;
            let channel = self.change_owed(header.stripe, header.amount as i32);
            if channel.owed >= half_window && !channel.has_asked {
                let owed = std::mem::take(&mut channel.owed) as usize;
                send(credit(Kind::CREDIT, header, owed, owed >= URGENT_CREDIT));
            }
        }
        while let Some(request) = (self.requests)
            .pop_front_if(|request| self.granted + request.amount as usize <= self.limits.pool)
        {
            self.change_owed(request.stripe, -(request.amount as i32)).has_asked = false;
            send(credit(Kind::GRANT, request, request.amount as usize, true));
        }
    }

    /// What the channels have of the pool.
    #[cfg(test)]
    pub fn granted(&self) -> usize {
        self.granted
    }

    fn change_owed(&mut self, stripe: u32, change: i32) -> &mut Channel {
        let channel = &mut self.channels[stripe as usize];
        let of_pool = |channel: &Channel| channel.owed.min(0).unsigned_abs() as usize;
        self.granted -= of_pool(channel);
        channel.owed += change;
        self.granted += of_pool(channel);
        channel
    }
}
