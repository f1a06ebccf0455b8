//! How members add up to their workload, and workloads to cgpin's tree.

use std::ops::{AddAssign, SubAssign};

use super::{Workload, is_grouped};
use crate::model::{Enforcement, Field, Limit, MAX_AMOUNT, Resources, Shares, Sum, peak};

impl Workload {
    /// What the limits name, or else what the members add up to, for a field that is written as it is.
    pub fn amount(&self, field: Field) -> Option<Limit> {
        let amount = |resources: &Resources| resources.field(field).amount();
        let each = || self.members.iter().map(|member| amount(&member.resources));
        let or_zero =
            |resources: &Resources| amount(resources).map_or(0, |own| own.finite().unwrap_or(u64::MAX));
        let of_members = || match field.row().sum {
            Sum::Peak => each().flatten().next().map(|_| Limit::At(self.peak_of(or_zero))),
            Sum::PeakOfLimits => self.peak_limit(amount),
            Sum::Highest => each().flatten().max(),
            Sum::Common => each().reduce(|all, own| all.filter(|_| all == own))?,
            Sum::Placement | Sum::Derived => None,
        };
        let most = (*field.row().range.end()).min(MAX_AMOUNT);
        self.limits.as_deref().and_then(amount).or_else(|| Some(of_members()?.map(|sum| sum.min(most))))
    }

    /// A weight for the whole overrules idle members.
    pub fn is_idle(&self) -> bool {
        self.amount(Field::CpuIdle) == Some(Limit::At(1))
            && self.limits.as_ref().is_none_or(|limits| limits.shares().is_none())
    }

    pub fn peak_of(&self, amount: impl Fn(&Resources) -> u64) -> u64 {
        peak(self.members.iter().map(|member| (member.role, amount(&member.resources))))
    }

    /// The members' peak, if there are members and each has a finite limit.
    pub fn peak_limit(&self, limit: impl Fn(&Resources) -> Option<Limit>) -> Option<Limit> {
        let finite = |resources: &Resources| limit(resources).and_then(Limit::finite);
        let bounded = self.members.iter().all(|member| finite(&member.resources).is_some());
        (bounded && !self.members.is_empty())
            .then(|| Limit::At(self.peak_of(|each| finite(each).unwrap_or(0))))
    }
}

/// The fields that protect memory. The kernel honours them only as far as every ancestor has them too.
pub const PROTECTIONS: [Field; 2] = [Field::MemoryReservation, Field::MemoryMin];

/// What a cgroup above cgpin's own workloads must hold for them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct GroupSums {
    /// Never 0 for a workload.
    pub shares: u64,
    /// The sum of their weights on v2. Only the pool group has it.
    pub weight: u64,
    /// The bytes of each of [`PROTECTIONS`].
    pub protection: [u128; 2],
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TreeSums {
    /// The top of the tree has no weight of cgpin's.
    pub all: GroupSums,
    pub shared_only: GroupSums,
    pub pool_group: GroupSums,
}

impl TreeSums {
    pub fn of(workload: &Workload) -> TreeSums {
        let mut sums = TreeSums::default();
        if workload.enforcement != Enforcement::Own {
            return sums;
        }
        let bytes =
            |field| workload.amount(field).map_or(0, |limit| limit.finite().unwrap_or(MAX_AMOUNT).into());
        sums.all.protection = PROTECTIONS.map(bytes);
        let group = match is_grouped(workload) {
            true => &mut sums.shared_only,
            false if workload.in_pool_group => &mut sums.pool_group,
            false => return sums,
        };
        let shares = if workload.is_idle() { Some(Shares::clamped(0)) } else { workload.shares() };
        let shares = shares.unwrap_or(Shares::DEFAULT);
        let weight = if is_grouped(workload) { 0 } else { shares.weight() };
        *group = GroupSums { shares: shares.get(), weight, ..sums.all };
        sums
    }

    fn paired_with(&mut self, other: TreeSums) -> [(&mut GroupSums, GroupSums); 3] {
        [
            (&mut self.all, other.all),
            (&mut self.shared_only, other.shared_only),
            (&mut self.pool_group, other.pool_group),
        ]
    }
}

impl AddAssign for TreeSums {
    fn add_assign(&mut self, other: TreeSums) {
        for (sums, other) in self.paired_with(other) {
            sums.shares += other.shares;
            sums.weight += other.weight;
            sums.protection.iter_mut().zip(other.protection).for_each(|(sum, bytes)| *sum += bytes);
        }
    }
}

impl SubAssign for TreeSums {
    fn sub_assign(&mut self, other: TreeSums) {
        for (sums, other) in self.paired_with(other) {
            sums.shares -= other.shares;
            sums.weight -= other.weight;
            sums.protection.iter_mut().zip(other.protection).for_each(|(sum, bytes)| *sum -= bytes);
        }
    }
}
