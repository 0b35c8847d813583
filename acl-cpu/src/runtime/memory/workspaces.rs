//! How much workspace a device asks for.

use super::super::operator::Purpose;
use crate::ops::Plan;

/// With less than this, a card's workspaces would take too large a share of a device.
const SMALLEST_CARD: usize = 2 << 30;

/// Our kernels touch only what they need of a workspace, so the rest takes addresses and none of the host's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Workspaces {
    /// Only what our kernels need.
    Own,
    /// A card's, but for expanded weights. Those run to gigabytes, and would keep out models that the host can hold.
    Bounded,
    Card,
}

impl Workspaces {
    pub fn for_device(is_dry_run: bool, memory: usize) -> Self {
        match memory {
            _ if is_dry_run => Self::Card,
            SMALLEST_CARD.. => Self::Bounded,
            _ => Self::Own,
        }
    }

    pub fn size(self, plan: &Plan, purpose: Purpose) -> usize {
        let card = plan.card_workspace();
        let bounded = card.always + if purpose == Purpose::Sizing { card.at_other_lengths } else { 0 };
        plan.workspace_size().saturating_add(match self {
            Self::Own => 0,
            Self::Bounded => bounded,
            Self::Card => bounded.saturating_add(card.expanded_weights),
        })
    }
}
