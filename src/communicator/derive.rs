//! New communicators from an old one: split and shrink.

use std::collections::HashMap;
use std::sync::Arc;

use super::Communicator;
use super::rank::Rank;
use super::start::{Starting, equip};
use crate::bootstrap::Health;
use crate::config::Config;
use crate::error::{Result, error};

/// How many communicators each list of old ranks has formed. Only its members count, so they agree.
#[derive(Default)]
pub(super) struct Children(HashMap<Vec<usize>, u64>);

impl Communicator {
    /// Divides the ranks by `color` into new communicators, ordered by `key` and then by old rank.
    /// All ranks call it; those without a colour get none.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        self.start_split(color, key, self.rank.config.clone())?.wait()
    }

    /// A communicator of all ranks but `excluded`, in their old order. Only those ranks call it. It works
    /// after a failure too, whichever rank was lost.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        self.start_shrink(excluded, self.rank.config.clone())?.wait().and_then(super::joined)
    }

    pub(crate) fn start_split(&self, color: Option<u32>, key: i32, config: Config) -> Result<Starting> {
        self.status()?;
        let parent = Arc::clone(&self.rank);
        Starting::new(format!("rank {}", self.rank()), None, config.start_up(), move || {
            let wishes = parent.member.all_gather(&(color, key))?;
            let mut members: Vec<_> = (0..wishes.len()).filter(|&rank| color.is_some() && wishes[rank].0 == color).collect();
            members.sort_by_key(|&rank| wishes[rank].1);
            let Some(rank) = members.iter().position(|&rank| rank == parent.setting.rank) else { return Ok(None) };
            let health = Health::new(rank, members.len())?;
            derive(parent, members, config, health).map(Some)
        })
    }

    pub(crate) fn start_shrink(&self, excluded: &[usize], config: Config) -> Result<Starting> {
        self.rank.epoch.check()?;
        let (me, ranks) = (self.rank(), self.ranks());
        if let Some(rank) = excluded.iter().find(|&&rank| rank >= ranks) {
            return Err(error!(InvalidArgument, "cannot exclude rank {rank}: the ranks go from 0 to {}", ranks - 1));
        }
        let members: Vec<_> = (0..ranks).filter(|rank| !excluded.contains(rank)).collect();
        let rank = members.binary_search(&me).map_err(|_| error!(InvalidArgument, "rank {me} is excluded, so it must not call shrink"))?;
        let (parent, health) = (Arc::clone(&self.rank), Health::new(rank, members.len())?);
        Starting::new(format!("rank {rank}"), Some(health.clone()), config.start_up(), move || {
            derive(parent, members, config, health).map(Some)
        })
    }
}

fn derive(parent: Arc<Rank>, members: Vec<usize>, config: Config, health: Arc<Health>) -> Result<Communicator> {
    let earlier = *parent.children.lock().0.entry(members.clone()).and_modify(|count| *count += 1).or_default();
    let (member, device) = (parent.member.derive(&members, earlier, &config, health.clone())?, parent.device);
    drop(parent);
    equip(member, device, config, health)
}
