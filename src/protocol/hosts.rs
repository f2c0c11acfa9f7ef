//! Which ranks are on which host.

/// The hosts of a job. They are numbered in the order of their lowest ranks. A team groups its
/// members by one too, with their indices as the ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hosts {
    /// The host of each rank.
    of_rank: Box<[u32]>,
    /// All ranks, host by host.
    ranks: Box<[u32]>,
    /// Where each host's ranks begin in `ranks`, and then where the last host's end.
    starts: Box<[u32]>,
}

impl Hosts {
    /// Numbers the hosts. `lowest` has, for each rank, the lowest rank on its host.
    pub fn new(lowest: &[usize]) -> Self {
        let mut ranks: Box<[u32]> = (0..lowest.len() as u32).collect();
        ranks.sort_by_key(|&rank| lowest[rank as usize]);
        let (mut of_rank, mut starts) = (vec![0; ranks.len()], vec![0]);
        for (host, on_host) in
            ranks.chunk_by(|&a, &b| lowest[a as usize] == lowest[b as usize]).enumerate()
        {
            on_host.iter().for_each(|&rank| of_rank[rank as usize] = host as u32);
            starts.push(starts[host] + on_host.len() as u32);
        }
        Self { of_rank: of_rank.into(), ranks, starts: starts.into() }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    pub fn of_rank(&self, rank: usize) -> usize {
        self.of_rank[rank] as usize
    }

    /// The ranks of a host, in order.
    #[inline]
    pub fn ranks_of(&self, host: usize) -> &[u32] {
        &self.ranks[self.starts[host] as usize..self.starts[host + 1] as usize]
    }

    /// A rank's position among the ranks of its host.
    pub fn position(&self, rank: usize) -> usize {
        self.ranks_of(self.of_rank(rank)).partition_point(|&other| (other as usize) < rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_are_dealt_in_turn_are_grouped_by_host() {
        let hosts = Hosts::new(&[0, 1, 2, 0, 1, 0]);
        assert_eq!((hosts.count(), hosts.of_rank(4), hosts.position(5)), (3, 1, 2));
        assert_eq!([0, 1, 2].map(|host| hosts.ranks_of(host)), [&[0, 3, 5][..], &[1, 4], &[2]]);
    }
}
